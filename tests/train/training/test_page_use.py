import pytest

from maple_train import train
from maple_train.analysis.report import write_report
from maple_train.training.page_use import page_use
from tests.train import runs
from tests.train.objectives.test_plugins import DENOISE


def test_a_run_whose_llm_adds_nothing_says_so_at_its_end_and_in_the_report(make_config, caplog, tmp_path):
    caplog.set_level("INFO", "maple_train")
    output = train(make_config()).output
    last = runs.lines(output, "validation")[-1]
    assert last["val_other_page"] == pytest.approx(last["val_loss_diff"] * (1 + last["val_page_gap"]))
    assert 0 < abs(last["val_page_gap"]) < 0.02
    assert caplog.messages[-1].startswith("The LLM makes little or no use of the pages: ")
    write_report([output], tmp_path / "report.html", pages=0)
    assert caplog.messages[-1] in (tmp_path / "report.html").read_text()


def test_a_run_that_needs_its_llm_to_read_the_page_says_so(make_config):
    stages = [{"kind": "joint", "steps": 30, "image_ratio": 1, "lr": 1e-2, "visual_lr": 1e-2}]
    output = train(make_config(objective=DENOISE | {"width": 32}, stages=stages)).output
    assert page_use(runs.lines(output, None)).startswith("The LLM is using the pages: ")


def test_with_no_llm_in_the_path_nothing_is_claimed(make_config):
    output = train(make_config(objective={"use_llm": False}, stages=[{"kind": "warmup", "steps": 1}])).output
    assert "was not measured" in page_use(runs.lines(output, None))
