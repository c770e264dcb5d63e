import json
import shutil
import subprocess
import sys
from pathlib import Path

import pymupdf
import pytest
from typer.testing import CliRunner

from maple_data.dataset import open_dataset
from maple_train.training.folder import open_run
from pipelines.study import app, typeset_blank
from tests.train.evaluation.benchmark_files import sums, write_rows

STUDY = Path(__file__).parents[3] / "pipelines" / "study.py"
LEAKED = sums([3])[0]["question"]


def prose(number):
    return f"Note {number} proves that the sum of {number} even numbers is even, by induction on their count."


@pytest.fixture
def arguments(tiny_llama, tmp_path):
    (tmp_path / "pdfs").mkdir()
    for number, text in enumerate([*map(prose, range(4)), f"Exercise for the reader. {LEAKED}"]):
        with pymupdf.open() as document:
            document.new_page().insert_textbox(pymupdf.Rect(60, 60, 330, 200), text)
            document.save(tmp_path / "pdfs" / f"{number}.pdf")
    write_rows(tmp_path / "notes.jsonl", [{"text": text} for text in [*map(prose, range(5, 9)), LEAKED]])
    write_rows(tmp_path / "data" / "gsm8k.jsonl", sums(range(8)))
    write_rows(tmp_path / "sft.jsonl", sums(range(20, 30)))
    options = {
        "pdfs": tmp_path / "pdfs", "model": tiny_llama, "out": tmp_path / "study", "data": tmp_path / "data",
        "text": tmp_path / "notes.jsonl", "sft": tmp_path / "sft.jsonl", "warmup-steps": 1, "steps": 4,
        "sft-steps": 1, "snapshots": 2, "batch-tokens": 256, "limit": 2, "max-new-tokens": 4, "workers": 1,
        "set": f"data.cache={tmp_path / 'cache'}",
    }  # fmt: skip
    return ["--json", *(f"--{name}={value}" for name, value in options.items())]


def test_a_killed_study_resumes_to_a_report_of_matched_decontaminated_arms(arguments, tmp_path):
    out, command = tmp_path / "study", [sys.executable, str(STUDY), *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        log = ""
        while (line := first.stderr.readline()) and "Training MAPLE" not in line:
            log += line
        first.kill()
    assert line, log
    trained = (out / "runs" / "TP" / "metrics.jsonl").read_text()  # holds timings, which no rerun repeats

    second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 0, second.stderr
    assert (out / "runs" / "TP" / "metrics.jsonl").read_text() == trained

    for pages in map(open_dataset, (out / "pages", out / "blank" / "pages")):
        assert len(pages) == 4 and not any("Tom" in page.text for page in pages)
    assert "Tom" not in (out / "blank" / "text.jsonl").read_text()
    for name in ("", "-blank"):
        maple, tp = (open_run(out / "runs" / f"{arm}{name}").config for arm in ("MAPLE", "TP"))
        assert (maple.data, maple.batch, maple.optimizer) == (tp.data, tp.batch, tp.optimizer)
        assert maple.stages[1].model_copy(update={"kind": "text"}) == tp.stages[0]

    report = json.loads(second.stdout)
    pairs = {(each["model"], each["baseline"]) for each in report["differences"]}
    assert pairs >= {("MAPLE", "TP"), ("MAPLE-blank", "TP-blank"), ("MAPLE-SFT", "TP-SFT"), ("TP", "base")}
    chat = {each["model"] for each in report["scores"] if each["settings"].get("chat")}
    assert chat == {"base-SFT", "TP-SFT", "MAPLE-SFT"}
    assert report["missing"] == []
    names = {Path(file).stem for file in report["figures"]}
    assert names >= {"scores-over-training", "loss-against-gsm8k-bpb", "reconstructions-2", "geometry-2"}
    scatter = json.loads((out / "report_files" / "loss-against-gsm8k-bpb.json").read_text())["numbers"]
    text_loss = {line["step"]: line.get("val_loss_ce") for line in open_run(out / "runs" / "TP").metrics()}
    [cloud] = [each for each in scatter if each["model"] == "TP"]
    assert [(p["step"], p["loss"]) for p in cloud["points"]] == [
        (step, text_loss[step]) for step in (0, 2, 4)
    ]


def test_without_source_text_the_blank_arms_get_all_of_the_text_layer(page_dataset, tmp_path):
    shutil.copytree(page_dataset, tmp_path / "pages")
    write_rows(tmp_path / "questions.jsonl", sums([3]))
    typeset_blank(None, tmp_path, [str(tmp_path / "questions.jsonl")], workers=1)
    rows = (tmp_path / "blank" / "text.jsonl").read_text().splitlines()
    words = [word for row in rows for word in json.loads(row)["text"].split()]
    assert words == [word for page in open_dataset(page_dataset) for word in page.text.split()]
    assert len(list((tmp_path / "blank" / "pdfs").rglob("*.pdf"))) == len(rows)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--set=optimizer.lrr=1", "Did you mean 'lr'"),
        ("--set=stages.0.steps=9", "the study sets each arm's"),
        ("--tasks=math500", "has no file for math500"),
        ("--sft=absent.jsonl", "no file matches absent.jsonl"),
        ("--text=absent.tex", "absent.tex"),
    ],
)
def test_a_mistake_stops_the_study_before_anything_is_built(arguments, tmp_path, extra, message):
    result = CliRunner().invoke(app, [*arguments, extra])
    assert message in json.loads(result.stdout)["error"]
    assert not (tmp_path / "study" / "pages").exists()
