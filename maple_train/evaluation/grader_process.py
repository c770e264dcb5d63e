"""What runs in the child process of `grader.Grader`."""

import logging
import warnings
from collections.abc import Callable

from maple_train.evaluation.equivalence import equivalent
from maple_train.evaluation.extraction import final_answer, gold_answer


def start() -> Callable[[str, list[str]], tuple[bool, str | None]]:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    equivalent([r"\sqrt{4}"], ["2"])  # The parser builds its tables on first use.
    return _mark


def _mark(response: str, golds: list[str]) -> tuple[bool, str | None]:
    answer = final_answer(response)
    gold = [part for text in golds for part in gold_answer(text)]
    return equivalent(answer, gold), ", ".join(answer) or None
