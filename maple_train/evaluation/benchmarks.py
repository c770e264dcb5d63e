"""The paper's benchmarks as items, from the hub or from a folder of files."""

import dataclasses
import hashlib
import json
import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maple_core.errors import MapleError, UsageError
from maple_core.settings import nearest
from maple_core.textfiles import TABLE_SUFFIXES, Row, content_suffix, read_rows
from maple_train.evaluation.grader import gold_parts

LETTERS = string.ascii_uppercase
_MMLU_MATHS = (
    "abstract_algebra",
    "college_mathematics",
    "elementary_mathematics",
    "high_school_mathematics",
    "high_school_statistics",
)


@dataclass(frozen=True)
class Source:
    title: str
    repo: str
    subset: str | None = None
    test: str = "test"
    train: str | None = None
    subjects: tuple[str, ...] = ()
    """The subjects kept, where this is part of a larger benchmark."""


SOURCES = {
    "math500": Source("MATH-500", "HuggingFaceH4/MATH-500"),
    "gsm8k": Source("GSM8K", "openai/gsm8k", "main", train="train"),
    "olympiadbench": Source("OlympiadBench", "Hothan/OlympiadBench", "OE_TO_maths_en_COMP", test="train"),
    "aime24": Source("AIME-24", "HuggingFaceH4/aime_2024", test="train"),
    "mmlu": Source("MMLU", "cais/mmlu", "all", train="dev"),
    "mmlu_math": Source("MMLU maths", "cais/mmlu", "all", train="dev", subjects=_MMLU_MATHS),
    "mmlu_pro": Source("MMLU-Pro", "TIGER-Lab/MMLU-Pro", train="validation"),
    "mmlu_pro_math": Source("MMLU-Pro maths", "TIGER-Lab/MMLU-Pro", train="validation", subjects=("math",)),
}


@dataclass(frozen=True)
class Item:
    id: str
    """A hash of the content, so that scores pair up across models, files and limits."""
    question: str
    solution: str
    """The reference solution; for multiple choice, the text of the right option."""
    answer: str
    """The gold; for multiple choice, its letter."""
    choices: tuple[str, ...] = ()
    subject: str = ""


@dataclass(frozen=True)
class Benchmark:
    name: str
    items: list[Item]
    """In order of id. That is a fixed shuffle, so the first N are a fair sample of any sorted file."""
    pool: list[Item]
    """Where examples come from. None of their questions is among the items."""
    shots: int
    set_aside: int
    """How many test rows serve as examples, for want of a training split, and are not scored."""

    def examples(self, item: Item) -> list[Item]:
        """The few-shot examples for `item`, from its own subject where there are any."""
        if self.set_aside:
            return self.pool
        return sorted(self.pool, key=lambda example: example.subject != item.subject)[: self.shots]


def task_names(tasks: Sequence[str], data: Path | None) -> list[str]:
    """Canonical names, however `tasks` are spelled. No tasks means all there are."""
    if data and not data.is_dir():
        raise UsageError(f"--data must be a folder of benchmark files, and {data} is not a folder.")
    known = {_squeezed(name): name for name in SOURCES} | {"olympiad": "olympiadbench", "aime": "aime24"}
    for task in tasks:
        if _squeezed(task) not in known:
            raise UsageError(f"There is no task '{task}'. {nearest(task, list(SOURCES))}")
    if tasks:
        return list(dict.fromkeys(known[_squeezed(task)] for task in tasks))
    names = [name for name in SOURCES if not data or _local_file(name, data, train=False)]
    if not names:
        raise UsageError(f"{data} holds no benchmark file. Name each after its task: {', '.join(SOURCES)}.")
    return names


def load_benchmark(name: str, data: Path | None, shots: int) -> Benchmark:
    items = _items(name, data, train=False)
    if not items:
        raise MapleError(f"{name} has no rows in {data or SOURCES[name].repo}.")
    asked = {item.question for item in items}
    train = _items(name, data, train=True) if shots else []
    pool = [item for item in train if item.question not in asked]
    if len(pool) >= shots:
        return Benchmark(name, items, pool, shots, set_aside=0)
    # Olympiad solutions run to thousands of tokens; four of the shorter ones fit a context.
    shorter = sorted(items, key=lambda item: len(item.question + item.solution))[
        : max(len(items) // 2, shots)
    ]
    pool = sorted(shorter, key=lambda item: item.id)[:shots]
    shown = {item.question for item in pool}
    scored = [item for item in items if item.question not in shown]
    if not scored:
        raise UsageError(
            f"{name} has {len(items)} rows and no training split, so {shots} examples leave nothing to "
            f"score. Lower --shots, or add {name}_train.jsonl."
        )
    return Benchmark(name, scored, pool, shots, set_aside=len(items) - len(scored))


def _items(name: str, data: Path | None, train: bool) -> list[Item]:
    rows = _local_rows(name, data, train) if data else _hub_rows(SOURCES[name], train)
    subjects = SOURCES[name].subjects
    items, seen = [], Counter[str]()
    for row in rows:
        item = _item(row, multiple_choice=name.startswith("mmlu"))
        if subjects and item.subject and item.subject not in subjects:
            continue
        seen[item.id] += 1  # MMLU repeats some rows, and published scores count each
        items.append(
            item if seen[item.id] == 1 else dataclasses.replace(item, id=f"{item.id}-{seen[item.id]}")
        )
    return sorted(items, key=lambda item: item.id)


def _item(row: Row, multiple_choice: bool) -> Item:
    values = {key.strip().lower(): value for key, value in row.values.items()}

    def field(*keys: str, required: bool = True) -> Any:
        found = [values[key] for key in keys if values.get(key) not in (None, "", [])]
        if required and not found:
            raise MapleError(f"{row.where} has no {' or '.join(map(repr, keys))}.")
        return found[0] if found else ""

    question = f"{field('context', required=False)}\n{field('problem', 'question')}".strip()
    choices: tuple[str, ...] = ()
    if multiple_choice:
        options, key = field("choices", "options"), str(field("answer", "answer_index")).strip().upper()
        if not isinstance(options, list) or not 2 <= len(options) <= len(LETTERS):
            raise MapleError(f"{row.where}: the choices must be a list of 2 to {len(LETTERS)} options.")
        choices = tuple(str(option).strip() for option in options)
        index = int(key) if key.isdecimal() else LETTERS.find(key) if len(key) == 1 else -1
        if not 0 <= index < len(choices):
            raise MapleError(f"{row.where}: the answer {key} is no option's letter or position from 0.")
        answer, solution = LETTERS[index], choices[index] or LETTERS[index]
    else:
        try:
            answer = ", ".join(gold_parts(field("final_answer", "answer")))
        except ValueError as error:
            raise MapleError(f"{row.where}: {error}.") from None
        worked = field("solution", required=False) or answer
        solution = str(worked[0] if isinstance(worked, list) else worked).strip()
        if "####" in answer:  # GSM8K, whose calculator notes are not text that anyone writes
            solution, answer = re.sub(r"<<[^<>]*>>", "", solution), answer.rpartition("####")[2].strip()
    digest = hashlib.sha256(json.dumps([question, choices, solution, answer]).encode()).hexdigest()
    subject = str(field("subject", "category", "type", required=False))
    return Item(digest[:16], question, solution, answer, choices, subject)


def _hub_rows(source: Source, train: bool) -> Iterable[Row]:
    import datasets

    split = source.train if train else source.test
    if split is None:
        return []
    try:
        rows = datasets.load_dataset(source.repo, source.subset, split=split)
    except Exception as error:  # the hub client, its HTTP library and datasets each raise their own
        raise MapleError(
            f"{source.title} could not be loaded from the hub ({source.repo}): {error}\n"
            "Check the connection, or pass --data DIR with the benchmarks as JSONL files."
        ) from None
    return (Row(values, f"{source.repo} ({split})", line) for line, values in enumerate(rows, 1))


def _local_rows(name: str, data: Path, train: bool) -> Iterable[Row]:
    file = _local_file(name, data, train)
    if not file and SOURCES[name].subjects:
        file = _local_file(name.removesuffix("_math"), data, train)
    if not file and not train:
        present = [other for other in SOURCES if _local_file(other, data, train=False)]
        raise UsageError(
            f"{data} has no file for {name}, such as {name}.jsonl. It has: {', '.join(present) or 'no task'}."
        )
    return read_rows(file) if file else []


def _local_file(name: str, data: Path, train: bool) -> Path | None:
    """The file named after the task: gsm8k_test.jsonl, or with `train` gsm8k_train_2000.jsonl."""
    found = []
    for file in sorted(data.iterdir()):
        tasks = [task for task in SOURCES if _squeezed(file.name).startswith(_squeezed(task))]
        is_train = bool(re.search("train|dev|validation", file.name.lower()))
        is_table = content_suffix(file) in TABLE_SUFFIXES and not file.name.startswith(".")
        if is_table and max(tasks, key=len, default="") == name and is_train == train:
            found.append(file)
    if len(found) > 1:
        raise UsageError(f"{found[0]} and {found[1].name} could both be {name}. Move one out of the folder.")
    return found[0] if found else None


def _squeezed(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())
