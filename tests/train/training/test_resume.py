import json
import shutil
import signal
import subprocess
import sys
import time

import filelock
import pytest
import yaml

from maple_core.errors import MapleError, UsageError
from maple_data.dataset import convert
from maple_train.config_file import load_config
from maple_train.training.folder import open_run
from maple_train.training.run import train
from tests.stand_in_hub import stand_in_hub
from tests.train import runs, tiny


def stages(warmup=2, joint=4, **settings):
    return [{"kind": "warmup", "steps": warmup}, {"kind": "joint", "steps": joint, **settings}]


@pytest.fixture
def finished(trained_run, tmp_path):
    """A copy of the finished run, where `make_config()` points."""
    return shutil.copytree(trained_run, tmp_path / "run")


def test_a_run_killed_again_and_again_at_any_moment_ends_as_an_unbroken_one(make_config, trained_run):
    config = make_config(checkpoint={"every": 1, "keep": 1})
    moments = [("initial.partial", 3), ("step-00000000.partial", 3)]
    moments += [(f"checkpoints/.step-0000000{step}.partial", n) for step, n in ((1, 9), (2, 4), (4, 7))]
    moments += [
        ("step-00000003.old", 2),
        ("run.json", 9),
        ("snapshots/.step-00000006", 5),
        ("model.partial", 4),
    ]
    for text, count in moments:
        assert runs.train_in_processes(config, interrupt=(signal.SIGKILL, text, count)) == [
            -signal.SIGKILL
        ], text
    assert train(config).finished
    runs.assert_identical(config.output, trained_run)
    assert runs.lines(config.output, "validation") == runs.lines(trained_run, "validation")
    assert [snapshot.step for snapshot in open_run(config.output).snapshots()] == [0, 2, 6]
    assert [path.name for path in (config.output / "checkpoints").iterdir()] == ["step-00000006"]
    assert not list(config.output.rglob("*.partial"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_the_step_in_hand_and_then_stops(make_config, trained_run, number):
    config = make_config()
    # The signal comes as the joint stage loads, far from any regular checkpoint.
    assert runs.train_in_processes(config, interrupt=(number, "step-00000002/progress.json", 1)) == [
        128 + number
    ]
    assert open_run(config.output).latest_checkpoint().step == runs.lines(config.output)[-1]["step"] == 3
    assert train(config).new_steps == 3
    runs.assert_identical(config.output, trained_run)


def test_the_command_survives_sigterm_and_resumes_from_the_config_that_it_saved(make_config, tmp_path):
    config = make_config(stages=stages(joint=10**6))
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json") | {"output": "run"}))
    command = [sys.executable, "-m", "maple_train", "run", "c.yaml", "--json"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as child:
        try:
            while child.poll() is None and not (config.output / "checkpoints" / "step-00000002").exists():
                time.sleep(0.05)
        finally:
            child.terminate()
        result = json.loads(child.stdout.read())
    assert (child.returncode, result["finished"]) == (143, False)
    assert result["step"] == runs.lines(config.output)[-1]["step"]
    assert (
        train(load_config(config.output / "config.yaml", [f"stages.1.steps={result['step']}"])).new_steps == 2
    )


@pytest.mark.parametrize(
    "settings", [{"model": {"lora": {"rank": 2}}}, {"runtime": {"precision": "fp16"}, "loss": {"text": 40}}]
)
def test_more_steps_and_more_stages_continue_as_if_planned_from_the_start(make_config, tmp_path, settings):
    reference = train(make_config(tmp_path / "unbroken", stages=stages(joint=6), **settings)).output
    for plan in (stages(warmup=1)[:1], stages(joint=1), stages(joint=3), stages(joint=6)):
        output = train(make_config(stages=plan, **settings)).output
    runs.assert_identical(output, reference)


def test_a_finished_run_has_nothing_to_do_even_without_its_base_model(make_config, tiny_llama, tmp_path):
    config = make_config(model={"llm": shutil.copytree(tiny_llama, tmp_path / "llm")}, stages=stages(1, 1))
    train(config)
    before = (config.output / "metrics.jsonl").read_bytes()
    shutil.rmtree(tmp_path / "llm")
    shutil.rmtree(config.output / "model")
    result = train(config)
    assert (result.new_steps, (result.model / "config.json").exists()) == (0, True)
    assert (config.output / "metrics.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1, "batch": {"tokens": 200}}, r"seed was 0.*batch\.tokens was 160"),
        ({"objective": {"mask_ratio": 0.5}}, r"objective\.mask_ratio"),
        ({"model": {"mar": "tiny"}}, r"model\.mar\.width"),
        ({"model": {"lora": {"rank": 2}}}, r"model\.lora"),
        ({"model": {"llm": "someone/else"}}, r"model\.llm"),
        ({"stages": stages(warmup=3)}, r"stages\.0\.steps"),
        ({"stages": stages(joint=3)}, r"stages\.1\.steps"),
        ({"stages": stages(lr=0.5)}, r"stages\.1\.lr"),
        ({"stages": stages()[:1]}, "stages has 1"),
    ],
)
def test_an_incompatible_change_is_refused_by_name_and_touches_nothing(make_config, finished, change, named):
    before = {path: path.read_bytes() for path in finished.rglob("*") if path.is_file()}
    with pytest.raises(UsageError, match=f"(?s){named}"):
        train(make_config(**change))
    assert {path: path.read_bytes() for path in finished.rglob("*") if path.is_file()} == before


def test_data_may_move_but_not_change(make_config, finished, page_dataset, tmp_path):
    assert train(make_config(data={"pages": shutil.copytree(page_dataset, tmp_path / "moved")})).finished
    with pytest.raises(UsageError, match=r"data\.pages has changed"):
        train(make_config(data={"pages": tiny.save_dataset(tmp_path / "more", documents=11)}))
    with pytest.raises(UsageError, match=r"data\.text has changed"):
        train(make_config(data={"text": tiny.save_rows(tmp_path / "t.jsonl", [{"text": "the sum"}])}))


def test_a_run_on_a_hub_dataset_resumes_at_the_commit_it_began_with(
    make_config, trained_run, page_dataset, tmp_path
):
    convert(page_dataset, tmp_path / "hf", "hf")
    files = {
        str(p.relative_to(tmp_path / "hf")): p.read_bytes()
        for p in (tmp_path / "hf").rglob("*")
        if p.is_file()
    }
    data = {"pages": "hf://datasets/someone/pages"}
    with stand_in_hub(tmp_path / "hub") as hub:
        hub.add("someone/pages", files)
        train(make_config(data=data, stages=stages(joint=1)))
        hub.add("someone/pages", {"manifest.json": b"a later commit, which this run must never read"})
        runs.assert_identical(train(make_config(data=data)).output, trained_run)


def test_a_damaged_checkpoint_and_a_torn_line_cost_only_their_steps(make_config, finished, trained_run):
    (finished / "checkpoints" / "step-00000006" / "optimizer-00000.safetensors").write_bytes(b"cut")
    with open(finished / "metrics.jsonl", "a") as metrics:
        metrics.write('{"event": "tra')
    assert train(make_config()).new_steps == 4
    runs.assert_identical(finished, trained_run)


def test_a_run_whose_checkpoints_were_deleted_is_not_started_over(make_config, finished):
    shutil.rmtree(finished / "checkpoints")
    with pytest.raises(MapleError, match="no whole checkpoint"):
        train(make_config())
    assert len(open_run(finished).snapshots()) == 3


def test_a_checkpoint_from_a_later_release_is_refused(make_config, finished):
    record = finished / "checkpoints" / "step-00000006" / "snapshot.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    with pytest.raises(MapleError, match=r"format version 99.*Upgrade"):
        train(make_config())


def test_a_folder_that_is_in_use_or_holds_other_work_is_left_alone(make_config, finished, tmp_path):
    with filelock.FileLock(finished / ".lock"), pytest.raises(MapleError, match="already training"):
        train(make_config())
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UsageError, match=r"config\.yaml would be replaced"):
        train(make_config(output=tmp_path))
    assert (tmp_path / "config.yaml").read_text() == "mine"
