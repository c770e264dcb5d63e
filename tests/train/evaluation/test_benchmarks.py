import pytest

from maple_core.errors import MapleError, UsageError
from maple_data.pages.contamination import load_questions
from maple_train.evaluation.benchmarks import load_benchmark, task_names
from tests.train.evaluation.benchmark_files import sums, write_benchmarks, write_rows


@pytest.fixture
def data(tmp_path):
    return write_benchmarks(tmp_path)


def test_examples_come_from_the_training_split_and_are_never_test_questions(data):
    benchmark = load_benchmark("gsm8k", data, shots=4)
    examples = {example.question for item in benchmark.items for example in benchmark.examples(item)}
    assert (len(benchmark.items), benchmark.set_aside, len(examples)) == (6, 0, 4)
    assert not {item.question for item in benchmark.pool} & {item.question for item in benchmark.items}


def test_without_a_training_split_four_rows_are_set_aside(data):
    benchmark = load_benchmark("math500", data, shots=4)
    assert (len(benchmark.items), benchmark.set_aside) == (6, 4)
    assert not set(benchmark.examples(benchmark.items[0])) & set(benchmark.items)
    assert len(load_benchmark("math500", data, shots=0).items) == 10


def test_a_repeat_of_an_example_is_not_scored(tmp_path):
    write_rows(tmp_path / "gsm8k.jsonl", sums(range(8)) * 2)
    benchmark = load_benchmark("gsm8k", tmp_path, shots=2)
    assert not {item.question for item in benchmark.pool} & {item.question for item in benchmark.items}
    assert len({item.id for item in benchmark.items}) == len(benchmark.items) == 16 - benchmark.set_aside


def test_the_order_of_a_file_changes_neither_the_examples_nor_a_limited_sample(tmp_path):
    write_rows(tmp_path / "a" / "gsm8k.jsonl", sums(range(30)))
    write_rows(tmp_path / "b" / "GSM8K-test.jsonl", sums(range(30))[::-1])
    assert load_benchmark("gsm8k", tmp_path / "a", 4) == load_benchmark("gsm8k", tmp_path / "b", 4)


def test_the_maths_subset_is_cut_from_the_whole_and_examples_follow_the_subject(tmp_path):
    def rows(tag):
        return [
            {"question": f"{tag} {subject} {n}", "options": ["x", "y"], "answer": "B", "category": subject}
            for subject in ("law", "math")
            for n in range(3)
        ]

    write_rows(tmp_path / "mmlu_pro.jsonl", rows("test"))
    write_rows(tmp_path / "mmlu_pro_validation.jsonl", rows("dev"))
    subset, whole = (load_benchmark(name, tmp_path, 2) for name in ("mmlu_pro_math", "mmlu_pro"))
    assert [(item.subject, item.answer, item.solution) for item in subset.items] == [("math", "B", "y")] * 3
    assert all(
        {example.subject for example in whole.examples(item)} == {item.subject} for item in whole.items
    )


def test_the_maths_subset_is_never_passed_off_as_all_of_mmlu(data):
    with pytest.raises(UsageError, match=r"no file for mmlu,.*mmlu_math"):
        load_benchmark("mmlu", data, 4)


def test_cutting_the_maths_subset_from_the_whole_needs_a_subject_column(tmp_path):
    row = {"question": "?", "choices": ["x", "y"], "answer": 0}
    write_rows(tmp_path / "mmlu.jsonl", [row])
    with pytest.raises(MapleError, match="line 1 has no value for 'subject'"):
        load_benchmark("mmlu_math", tmp_path, 0)
    write_rows(tmp_path / "mmlu.jsonl", [row | {" Subject": name} for name in ("Abstract Algebra", "law")])
    assert [item.subject for item in load_benchmark("mmlu_math", tmp_path, 0).items] == ["Abstract Algebra"]


@pytest.mark.parametrize("other", ["", " ", None, "Which of these many words is not asked in this test?"])
def test_the_question_that_is_asked_is_the_one_that_decontamination_looks_for(tmp_path, other):
    asked = "A farmer has seventeen sheep, and all but nine of them run away. How many are left on the farm?"
    write_rows(tmp_path / "math500.jsonl", [{"question": other, "Problem": asked, "answer": 9}])
    assert [item.question for item in load_benchmark("math500", tmp_path, 0).items] == [asked]
    assert load_questions([str(tmp_path / "math500.jsonl")]).match(asked)


def test_task_names_are_read_as_the_paper_spells_them(data):
    assert task_names(["MATH-500", "AIME-24", "MMLU-Pro", "math500"], None) == [
        "math500",
        "aime24",
        "mmlu_pro",
    ]
    assert task_names([], data) == ["math500", "gsm8k", "mmlu_math"]
    with pytest.raises(UsageError, match="Did you mean 'gsm8k'"):
        task_names(["gms8k"], None)


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("gsm8k", [*sums([1]), {"question": "?"}], "line 2 has no value for 'final_answer' or 'answer'"),
        ("mmlu", [{"question": "?", "choices": ["a", "b"], "answer": 2}], "line 1: the answer 2"),
        ("gsm8k", sums(range(4)), "leave nothing to score"),
        ("gsm8k", [], "has no rows"),
    ],
)
def test_a_bad_file_says_where_and_why(tmp_path, name, rows, message):
    write_rows(tmp_path / f"{name}.jsonl", rows)
    with pytest.raises(MapleError, match=message):
        load_benchmark(name, tmp_path, 4)


def test_the_real_files_give_every_row(test_data):
    data = test_data / "benchmarks"
    counts = {name: len(load_benchmark(name, data, 0).items) for name in task_names([], data)}
    assert counts == {
        "math500": 500,
        "gsm8k": 1319,
        "olympiadbench": 675,
        "aime24": 30,
        "mmlu_math": 1064,
        "mmlu_pro_math": 1351,
    }
