import json
import os
import pickle
import random
import subprocess
import sys

import pymupdf
import pytest

from maple_core.errors import MapleError, UsageError
from maple_data.pages.contamination import MIN_OVERLAP, Questions, load_questions, normalise
from maple_data.pages.text import extract_text
from maple_data.typeset import typeset

STOCK = "where the two numbers are relatively prime positive integers. Give their sum as your final answer."
QUESTIONS = [
    r"Compute $\sin^2 \theta + \dfrac{17}{4}$.",
    "A baker shares ninety rolls among seven shops so that no two shops receive the same number. "
    "How many rolls can the least favoured shop receive, at the very most?",
    r"Evaluate $\sum_{k=1}^{40} a_k^2$ when $a_k = 3k + 11$ for each index.",
    "一个口袋里有三个红球和五个白球，求摸出红球的概率。",
    "Which of these is true?",
    *(f"The {shape} has an area of p/q, {STOCK}" for shape in ("kite", "oval", "star")),
]


def write(path, questions, field="problem"):
    path.write_text("".join(json.dumps({"id": 1, field: question}) + "\n" for question in questions))
    return str(path)


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    return load_questions([write(tmp_path_factory.mktemp("questions") / "set.jsonl", QUESTIONS)])


@pytest.mark.parametrize(
    ("page", "line"),
    [
        ("Exercise 4.\nCompute sin² 𝜃 + 17\n4 .\nExercise 5.", 1),
        (QUESTIONS[0], 1),
        ("3. A BAKER shares ninety rolls among seven shops so that no two shops re-\nceive the", 2),
        ("Evaluate\n40\n∑\n𝑘=1\n𝑎2\n𝑘 when 𝑎𝑘= 3𝑘+ 11 for each index.", 3),
        ("例 2 一个口袋里有三个红球和五\n个白球, 求摸出红球的概率.", 4),
        (f"The oval has an area of 𝑝/𝑞, {STOCK}", 7),
    ],
)
def test_a_question_is_found_however_it_was_set(questions, page, line):
    assert questions.match(page) == f"set.jsonl:{line}"


@pytest.mark.parametrize(
    "page",
    [
        "",
        "\ud800",
        "Compute sin² 𝜃 + 19\n4 .",
        "A baker shares ninety rolls among his friends.",
        "Which of these is true?",
        f"Write the speed as a fraction, {STOCK}",
    ],
)
def test_other_numbers_short_overlaps_and_stock_phrases_are_no_match(questions, page):
    assert questions.match(page) is None


def test_questions_too_short_to_check_are_counted(questions):
    assert (len(questions), questions.too_short) == (7, 1)


def test_any_long_run_is_found_anywhere_on_a_page(tmp_path):
    rng = random.Random(0)

    def letters(count):
        return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=count))

    texts = [letters(rng.randint(MIN_OVERLAP, 400)) for _ in range(200)]
    questions = load_questions([write(tmp_path / "r.jsonl", texts)])
    for line, text in enumerate(texts, 1):
        start = rng.randint(0, len(text) - MIN_OVERLAP)
        page = (
            letters(rng.choice([0, 3, 900]))
            + text[start : start + MIN_OVERLAP]
            + letters(rng.choice([0, 900]))
        )
        assert questions.match(page) == f"r.jsonl:{line}"
        assert questions.match(letters(500) + text[start : start + MIN_OVERLAP // 2] + letters(500)) is None


def test_source_and_text_layer_normalise_alike():
    source = r"Gödel's \begin{array}{c|c} \mathbb{R} & \varphi \ne 1{,}000 \end{array}"
    source += r" \pmod{7} [asy]draw(A);[/asy]"
    assert normalise(source) == normalise("Go¨del’s ℝ 𝜑 ≠ 1,000 (mod 7)") == "godelsrφ1000mod7"


def test_the_digest_follows_the_questions_and_not_their_files(questions, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(QUESTIONS[:2]))
    write(tmp_path / "b.jsonl", QUESTIONS[:1:-1], field="Question")
    assert load_questions([str(tmp_path / "*")]).digest == questions.digest
    assert load_questions([str(tmp_path)]).digest != questions.digest


def test_stored_questions_come_back_unless_newer_or_damaged(questions):
    data = questions.to_bytes()
    again = Questions.from_bytes(data)
    assert (again.digest, again.too_short, again.match(QUESTIONS[3])) == (questions.digest, 1, "set.jsonl:4")
    with pytest.raises(MapleError, match="newer release"):
        Questions.from_bytes(data.replace(b'"format_version": 1', b'"format_version": 2'))
    with pytest.raises(MapleError, match="damaged"):
        Questions.from_bytes(data[:-9])


def test_it_travels_to_a_worker_that_has_no_heavy_library(questions):
    code = (
        "import pickle, sys; questions, page = pickle.load(sys.stdin.buffer); "
        "print(questions.match(page), 'torch' in sys.modules, 'pymupdf' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps((questions, QUESTIONS[1])), capture_output=True
    )
    assert done.stdout.split() == [b"set.jsonl:2", b"False", b"False"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        ("", "holds no question"),
        ('{"question": "Why?"}\n{', "line 2 is not valid JSON"),
        ('{"id": 1, "body": "x"}', "line 1 has no question: its fields are .'id', 'body'"),
        ('{"question": "Why?"}', "long enough"),
    ],
)
def test_a_bad_file_is_a_clear_error(tmp_path, content, message):
    if content is not None:
        (tmp_path / "q.jsonl").write_text(content)
    with pytest.raises(UsageError, match=message):
        load_questions([str(tmp_path / "q.jsonl")])


def test_typeset_math500_is_found_and_a_textbook_is_not(test_data, tmp_path):
    questions = load_questions([str(test_data / "benchmarks")])
    lines = (test_data / "benchmarks/math500.jsonl").read_text().splitlines()[::5]
    report = typeset(
        write(tmp_path / "p.jsonl", [json.loads(line)["problem"] for line in lines]),
        tmp_path / "out",
        workers=1,
    )
    documents = [pymupdf.open(path) for path in report.pdfs.rglob("*.pdf")]
    assert sum(any(questions.match(extract_text(page)) for page in pdf) for pdf in documents) >= 95
    with pymupdf.open(test_data / "corpus/textbook-abstract-algebra.pdf") as book:
        assert not any(questions.match(extract_text(page)) for page in book)


def test_a_blank_question_column_does_not_hide_the_problem(tmp_path):
    problem = "How many positive whole-number divisors does 196 have?"
    (tmp_path / "q.csv").write_text(f"question,problem\n,{problem}\n")
    assert load_questions([str(tmp_path / "q.csv")]).match(f"Exercise 4. {problem}") == "q.csv:2"


@pytest.mark.parametrize("pattern", ["", "**/*.jsonl"])
def test_a_subfolder_that_cannot_be_listed_is_an_error(tmp_path, monkeypatch, pattern):
    (tmp_path / "locked").mkdir()
    write(tmp_path / "q.jsonl", ["How many positive whole-number divisors does 196 have?"])
    scandir = os.scandir

    def refuse(path):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse)
    with pytest.raises(UsageError, match="locked: The folder cannot be listed: Permission denied"):
        load_questions([str(tmp_path / pattern)])


def test_files_of_other_kinds_in_a_folder_are_named(tmp_path, caplog):
    write(tmp_path / "q.jsonl", ["How many positive whole-number divisors does 196 have?"])
    (tmp_path / "more.txt").write_text("How many positive whole-number divisors does 225 have?")
    assert len(load_questions([str(tmp_path)])) == 1
    assert "left out 1 file of other kinds" in caplog.text and "more.txt" in caplog.text


def test_a_prompt_column_does_not_hide_the_query(tmp_path):
    query = "How many positive whole-number divisors does 196 have?"
    (tmp_path / "q.csv").write_text(f"prompt,query\nAnswer the question below and show every step.,{query}\n")
    assert load_questions([str(tmp_path / "q.csv")]).match(f"Exercise 4. {query}") == "q.csv:2"
