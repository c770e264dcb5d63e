import gzip
import json
import signal
import sqlite3
import subprocess
import sys
import time

import psutil
import pymupdf
import pytest

from maple_core.errors import MapleError, UsageError
from maple_data.typeset import typeset
from tests.programs import descendants, is_running, wait_for

COMMAND = [sys.executable, "-m", "maple_data", "typeset"]


def write_rows(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def rows(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def contents(out):
    """Every PDF's bytes and the text, after checking that the text names exactly those PDFs."""
    pdfs = {p.relative_to(out / "pdfs").as_posix(): p.read_bytes() for p in out.glob("pdfs/*/*")}
    text = rows(out / "text.jsonl")
    assert sorted(row["pdf"] for row in text) == sorted(pdfs)
    return pdfs, text


def test_every_input_is_written_or_accounted_for(tmp_path):
    folder = tmp_path / "in [1]"
    folder.mkdir()
    (folder / "a.MD").write_bytes("\ufeffSame *text*.\r\n".encode())
    (folder / "b.tex").write_text(r"Same \emph{text}.")
    (folder / "c é.txt").write_text("Plain *text*, é.", encoding="utf-16")
    (folder / "d.txt").write_bytes(b"caf\xe9")
    (folder / "e.jsonl.gz").write_bytes(
        gzip.compress(
            b'{"problem": "Why?", "solution": "So.", "answer": "no"}\n{broken\n\n'
            b'{"id": 3}\n{"text": " "}\n{"text": "Last."}'
        )
    )
    done = subprocess.run(
        [*COMMAND, folder, "--out", folder / "out", "--json", "--strict"], capture_output=True
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["removed"]) == (3, 0)
    assert [report[key] for key in ("documents", "written", "duplicates", "failed", "pages")] == [
        9,
        4,
        1,
        4,
        4,
    ]
    pdfs, text = contents(folder / "out")
    assert [row["text"] for row in text] == ["Same *text*.", "Plain *text*, é.", "Why?\n\nSo.", "Last."]
    assert pymupdf.open(stream=pdfs[text[2]["pdf"]])[0].get_text().split() == ["Why?", "So."]
    reasons = [row["reason"] for row in rows(folder / "out" / "ledger.jsonl") if row["reason"]]
    for reason, expected in zip(
        reasons, ["same text as", "not UTF-8", "not valid JSON", "--field", "empty"], strict=True
    ):
        assert expected in reason


def test_running_again_reuses_repairs_and_mirrors_the_inputs(tmp_path):
    source, out = write_rows(tmp_path / "a.jsonl", ["one", "two", "three"]), tmp_path / "out"
    first = typeset(source, out, workers=1)
    before = contents(out)
    assert typeset(source, out).reused == 3 and contents(out) == before

    (first.pdfs / before[1][0]["pdf"]).write_bytes(b"cut short")
    write_rows(source, ["one", "two", "four"])
    report = typeset(source, out, workers=1)
    pdfs, text = contents(out)
    assert (report.reused, report.removed, [row["text"] for row in text]) == (1, 1, ["one", "two", "four"])
    assert pdfs[text[0]["pdf"]] == before[0][text[0]["pdf"]]

    with pytest.raises(UsageError, match="no text under 'body'"):
        typeset(source, out, fields=["body"])
    assert contents(out) == (pdfs, text)


def test_an_unchanged_pdf_keeps_its_name_when_the_toolchain_changes(tmp_path):
    source, out = write_rows(tmp_path / "a.jsonl", ["one", "two"]), tmp_path / "out"
    typeset(source, out, workers=1)
    before = contents(out)
    (tmp_path / "unused.tex").write_text(r"\def\unused{x}")
    report = typeset(source, out, workers=1, preamble=tmp_path / "unused.tex")
    assert (report.reused, report.removed) == (0, 0) and contents(out) == before


def test_a_killed_run_leaves_no_process_and_resumes_to_the_same_bytes(tmp_path):
    source = write_rows(tmp_path / "a.jsonl", [f"Row {n}: $x^{{{n}}}$" for n in range(150)])
    out = tmp_path / "out"
    with subprocess.Popen([*COMMAND, source, "--out", out, "--workers", "2"]) as driver:
        while len(list(out.glob("pdfs/*/*.pdf"))) < 3:
            assert driver.poll() is None
            time.sleep(0.01)
        children = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    assert children and not (out / "text.jsonl").exists()
    alive = psutil.wait_procs(children, timeout=5)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert typeset(source, out, workers=2).reused >= 2
    typeset(source, tmp_path / "clean", workers=1)
    assert contents(out) == contents(tmp_path / "clean")


def test_a_document_that_takes_too_long_costs_only_itself(tmp_path):
    names = [f"\\m{letter}" for letter in "abcdefghijklmnopqrst"]
    bomb = (
        "".join(f"\\def{a}{{{(b + ' ') * 9}}}" for a, b in zip(names, [*names[1:], "x"], strict=True))
        + names[0]
    )
    report = typeset(
        write_rows(tmp_path / "a.jsonl", [bomb, "Fine."]),
        tmp_path / "out",
        syntax="latex",
        workers=1,
        timeout=5,
    )
    assert (report.written, report.failed) == (1, 1) and "took more than 5 s" in report.failures[0]["reason"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_pandoc_stuck_in_a_macro_does_not_outlive_the_command(tmp_path, number):
    (tmp_path / "a.tex").write_text(r"\def\b{x\b\b} $\b$")
    with subprocess.Popen([*COMMAND, tmp_path / "a.tex", "--out", tmp_path / "out"]) as driver:
        try:
            wait_for(lambda: any(p.cpu_times().user > 0.5 for p in descendants(driver.pid, "pandoc.lua")))
            family = descendants(driver.pid)
        finally:
            driver.send_signal(number)
    wait_for(lambda: not any(map(is_running, family)), 10)


def test_mistakes_are_refused_before_anything_is_written(tmp_path):
    source = write_rows(tmp_path / "a.jsonl", ["one"])
    (tmp_path / "a.rst").write_text("one")
    for inputs, out, message in [
        (tmp_path / "absent.md", "out", "does not exist"),
        (tmp_path / "a.rst", "out", "--from"),
        (source, ".", "inside the output folder"),
        (source, "a.rst", "did not write"),
    ]:
        with pytest.raises(UsageError, match=message):
            typeset(inputs, tmp_path / out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "a.rst"]


def test_a_folder_in_use_or_from_a_newer_release_is_refused(tmp_path):
    source, out = write_rows(tmp_path / "a.jsonl", ["one"]), tmp_path / "out"
    out.mkdir()
    other = sqlite3.connect(out / ".journal.sqlite", isolation_level=None)
    other.executescript("PRAGMA user_version = 2; BEGIN EXCLUSIVE")
    with pytest.raises(MapleError, match="Another typeset"):
        typeset(source, out)
    other.close()
    with pytest.raises(MapleError, match="newer release"):
        typeset(source, out)


def test_real_sources_are_set(test_data, tmp_path):
    problems = tmp_path / "math.jsonl"
    problems.write_text("".join((test_data / "benchmarks/math500.jsonl").read_text().splitlines(True)[::5]))
    assert typeset(problems, tmp_path / "math", workers=1).complete >= 95
    names = ("stacks-brauer", "zh-algebra-chapter1", "openlogic-computability")
    report = typeset([test_data / "latex" / f"{name}.tex" for name in names], tmp_path / "latex", workers=1)
    assert report.written == 3 and all(row["kept"] > 0.95 for row in rows(report.ledger))
