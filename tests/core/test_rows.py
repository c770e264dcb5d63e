import pytest

from maple_core.errors import MapleError
from maple_core.rows import Row, benchmark_question


def row(values):
    return Row(values, "rows.csv", 3)


def test_a_column_is_found_in_any_spelling_and_the_exact_one_wins():
    assert row({" Answer ": 0}).get("answer") == 0
    assert row({"TEXT": "a", "Text": "b"}).get("Text") == "b"


def test_a_filled_column_wins_over_a_blank_one_and_a_blank_one_over_null():
    values = row({"a": None, "b": " ", "c": "x"})
    assert [values.column("a", "b", "c"), values.column("a", "b"), values.column("a")] == ["c", "b", None]
    with pytest.raises(MapleError, match=r"rows\.csv, line 3 has no value for 'a' or 'b'.*are: a, b, c"):
        values.require("a", "b")


@pytest.mark.parametrize(
    "values",
    [
        {"question": "", "problem": "Why?"},
        {"question": "Why?", "problem": ""},
        {"question": "Why?", "problem": 17},
        {"instruction": "Answer briefly.", "input": "Why?"},
        {"instruction": "Why?", "input": ""},
    ],
)
def test_a_benchmark_question_is_the_column_that_holds_one(values):
    assert benchmark_question(row(values)) == "Why?"
