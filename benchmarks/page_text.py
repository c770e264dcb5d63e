"""The text layer against poppler's pdftotext: words shared, their order, and the cost of extraction.

    MAPLE_TEST_DATA=DIR python -m benchmarks.page_text [--pages 10] [--seed 0] [--worst 20]

A word is a run of letters and digits after NFKC, or one CJK character. "Shared" is the F1 of the two
multisets of words. "In order" is their longest common subsequence, as a share of the shared words.
Scores are averaged over a document's sampled pages, then over documents. Pages where neither side
finds a word are left out. pdftotext is a peer, not the truth: it reads tables by column, for example.
"""

import argparse
import csv
import os
import random
import re
import subprocess
import time
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from rapidfuzz.distance import LCSseq

from benchmarks.measuring import machine, print_table
from maple_data.pages.document import open_pdf
from maple_data.pages.render import render_page
from maple_data.pages.text import extract_text

_CJK = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_CJK}]|[^\\W_{_CJK}]+")


@dataclass(frozen=True)
class PageScore:
    name: str
    number: int
    shared: float
    in_order: float
    text_seconds: float
    render_seconds: float


def agreement(ours: str, theirs: str) -> tuple[float, float] | None:
    """The scores "shared" and "in order", or None if neither text has a word."""
    a, b = (_WORD.findall(unicodedata.normalize("NFKC", text)) for text in (ours, theirs))
    if not a and not b:
        return None
    shared = (Counter(a) & Counter(b)).total()
    return 2 * shared / (len(a) + len(b)), LCSseq.similarity(a, b) / shared if shared else 0.0


def pdftotext(pdf: Path, number: int, password: str) -> str:
    pages = ["-f", str(number + 1), "-l", str(number + 1)]
    command = ["pdftotext", "-cropbox", "-upw", password, *pages, str(pdf), "-"]
    result = subprocess.run(command, capture_output=True, check=True)
    if b"Missing language pack" in result.stderr:
        raise SystemExit(f"pdftotext cannot read the CJK text of {pdf.name}. Install poppler-data.")
    return result.stdout.decode(errors="replace")


def score_document(pdf: Path, password: str, pages: int, seed: int) -> Iterator[PageScore]:
    with open_pdf(pdf, [password]) as document:
        sample = random.Random(f"{seed} {pdf.name}").sample(range(len(document)), min(pages, len(document)))
        for number in sorted(sample):
            start = time.process_time()
            content = document[number].get_displaylist()
            render_page(content)
            rendered = time.process_time()
            text = extract_text(content)
            seconds = time.process_time() - rendered, rendered - start
            if scores := agreement(text, pdftotext(pdf, number, password)):
                yield PageScore(pdf.name, number, *scores, *seconds)


def summary_row(name: str, documents: list[list[PageScore]]) -> list[object]:
    def average(field: str) -> float:
        return mean(mean(getattr(page, field) for page in pages) for pages in documents)

    text, render = average("text_seconds"), average("render_seconds")
    scores = f"{average('shared'):.3f}", f"{average('in_order'):.3f}"
    return [name, sum(map(len, documents)), *scores, f"{1000 * text:.1f}", f"{text / render:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=os.environ.get("MAPLE_TEST_DATA"))
    parser.add_argument("--pages", type=int, default=10, help="pages sampled from each document")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--worst", type=int, default=20, help="how many of the worst pages to list")
    arguments = parser.parse_args()
    if arguments.data is None:
        parser.error("Give --data or set MAPLE_TEST_DATA: a folder that holds corpus/ and formats/.")
    with (arguments.data / "formats" / "expected.tsv").open() as table:
        passwords = {row["file"]: row["password"] for row in csv.DictReader(table, delimiter="\t")}

    print(machine(), end="\n\n")
    header = ["", "Pages", "Shared", "In order", "CPU ms a page", "Relative to rendering"]
    every_page = []
    for folder in ("corpus", "formats"):
        scored = (
            list(score_document(pdf, passwords.get(pdf.name, ""), arguments.pages, arguments.seed))
            for pdf in sorted((arguments.data / folder).glob("*.pdf"))
        )
        documents = [pages for pages in scored if pages]
        rows = [summary_row(pages[0].name, [pages]) for pages in documents]
        print_table(header, [*rows, summary_row(f"All of {folder}", documents)])
        every_page += [page for pages in documents for page in pages]
    worst = sorted(every_page, key=lambda page: page.shared * page.in_order)[: arguments.worst]
    rows = [[page.name, page.number, f"{page.shared:.3f}", f"{page.in_order:.3f}"] for page in worst]
    print_table(["Worst pages", "Number, from 0", "Shared", "In order"], rows)


if __name__ == "__main__":
    main()
