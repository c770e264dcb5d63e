"""A user's own objective, named as module:Name."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from maple_core.errors import MapleError, UsageError
from maple_train import train
from maple_train.analysis.report import write_report
from maple_train.training.export import export
from maple_train.training.folder import open_run
from tests.train import runs

MANUAL = (Path(__file__).parents[3] / "docs" / "objectives.md").read_text()
PLUGINS = "tests.train.objectives.plugins"
DENOISE = {"kind": f"{PLUGINS}:Denoise"}


def example(language, number=0):
    return re.findall(rf"(?s)```{language}\n(.*?)```", MANUAL)[number]


def test_the_manuals_objective_is_short_and_learns_from_the_command_line(make_config, tmp_path):
    assert len(example("python").splitlines()) < 40
    (tmp_path / "my_objective.py").write_text(example("python"))
    config = make_config(stages=[{"kind": "warmup", "steps": 20}, {"kind": "joint", "steps": 4}])
    (tmp_path / "c.yaml").write_text(
        yaml.safe_dump(config.model_dump(mode="json") | yaml.safe_load(example("yaml")))
    )
    # -P leaves the working directory off the path, as the installed command does.
    line = [sys.executable, "-P", "-m", "maple_train", "run", "c.yaml", "--json"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert json.loads(done.stdout).get("finished"), done.stderr
    assert "loss_latent" in done.stderr

    first, *_, last = runs.lines(config.output, "validation")
    assert last["val_loss_latent"] < 0.98 * first["val_loss_latent"]
    assert runs.lines(config.output)[0]["loss"] == 0.5 * runs.lines(config.output)[0]["loss_latent"]
    assert runs.weights(config.output)["visual.head.0.weight"].shape == (64, 32)
    assert "my_objective" not in sys.modules
    assert export(config.output, tmp_path / "exported").step == 24


def test_its_losses_are_weighted_its_defaults_recorded_and_its_frozen_layers_left_alone(
    make_config, tmp_path
):
    run = open_run(train(make_config(objective=DENOISE, validation={"samples": 1})).output)
    line = runs.lines(run.folder)[0]
    assert line["loss"] == pytest.approx(line["loss_clean"] + 0.25 * line["loss_row"])
    assert (run.config.objective.every, run.config.loss.row) == (2, 0.25)
    before, _, after = (runs.weights(snapshot.folder) for snapshot in run.snapshots())
    moved = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"embed", "head"}

    write_report([run.folder], tmp_path / "report.html", device="cpu")
    assert "does not generate cells" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_processes_give_it_the_losses_of_one(make_config, tmp_path, parallel):
    alone = train(make_config(tmp_path / "alone", objective=DENOISE)).output
    config = make_config(objective=DENOISE, runtime={"parallel": parallel}, batch={"micro_tokens": 50})
    assert runs.train_in_processes(config, ranks=2) == [0, 0]
    runs.assert_close(config.output, alone, event=None)


def test_it_resumes_bit_for_bit_even_if_it_draws_from_torchs_generator(make_config, tmp_path):
    objective, state = DENOISE | {"torch_noise": 1}, torch.get_rng_state()
    unbroken = train(make_config(tmp_path / "unbroken", objective=objective)).output
    assert torch.equal(torch.get_rng_state(), state)
    config = make_config(objective=objective, checkpoint={"every": 1})
    kill = (signal.SIGKILL, "checkpoints/.step-00000004.partial", 2)
    assert runs.train_in_processes(config, interrupt=kill) == [-signal.SIGKILL]
    with pytest.raises(UsageError, match=r"objective\.every was 2, and is now 3"):
        train(make_config(objective=objective | {"every": 3}))
    assert train(config).new_steps == 3
    runs.assert_identical(config.output, unbroken)


def test_a_built_in_objective_can_be_subclassed_and_keeps_its_options(make_config):
    objective = {"kind": f"{PLUGINS}:EveryOtherCell", "noise_draws": 1}
    result = train(
        make_config(objective=objective, validation={"samples": 1}, stages=[{"kind": "warmup", "steps": 1}])
    )
    assert runs.lines(result.output)[0]["loss_pix"] > 0
    assert len(list(result.output.glob("samples/*.png"))) == 2


def test_each_stages_objective_has_its_own_default_weights_and_may_add_a_loss(make_config):
    kinds = ("Denoise", "LightRow", "MaskedWithPenalty")
    stages = [{"kind": "warmup", "steps": 1, "objective": {"kind": f"{PLUGINS}:{kind}"}} for kind in kinds]
    _, light, penalised = runs.lines(train(make_config(objective=DENOISE, stages=stages)).output)
    assert light["loss"] == pytest.approx(light["loss_clean"] + 0.01 * light["loss_row"])
    assert penalised["loss_size"] > 0


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"objective": {"kind": "no_such_module:X"}}, "No module named 'no_such_module'"),
        ({"objective": {"kind": f"{PLUGINS}:Nothing"}}, "no attribute 'Nothing'"),
        ({"objective": {"kind": "pathlib:Path"}}, "not a subclass of maple_train.Objective"),
        ({"objective": {"kind": f"{PLUGINS}:Unfinished"}}, "must set `loss_weights`"),
        ({"objective": {"kind": f"{PLUGINS}:Reserved"}}, "loss named 'ce'"),
        (
            {"objective": DENOISE | {"widht": 3}, "loss": {"rows": 1}},
            r"(?s)widht: .*'width'.*loss\.rows: .*'row'",
        ),
        ({"objective": DENOISE | {"width": "wide"}}, r"objective\.width: .*integer"),
    ],
)
def test_a_mistake_in_naming_or_configuring_it_is_explained_before_anything_is_written(
    make_config, sections, message
):
    config = make_config(**sections)
    with pytest.raises(UsageError, match=message):
        train(config)
    assert not config.output.exists()


@pytest.mark.parametrize(("name", "message"), [("Miscounted", "count_targets says 1"), ("Misnamed", "claen")])
def test_losses_that_disagree_with_their_counts_are_an_error(make_config, name, message):
    with pytest.raises(MapleError, match=message):
        train(make_config(objective={"kind": f"{PLUGINS}:{name}"}))


def test_the_manuals_callback_adds_a_metric_and_stops_a_run_that_forgets(make_config, tmp_path, monkeypatch):
    config = make_config(stages=[{"kind": "text", "steps": 50, "lr": 3}], validation={"every": 1})
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(example("python", 1), names)
    *earlier, last = runs.lines(config.output, "validation")
    assert max(line["forgetting"] for line in earlier) <= 0.05 < last["forgetting"]
    assert (names["result"].finished, names["result"].step) == (False, last["step"])
