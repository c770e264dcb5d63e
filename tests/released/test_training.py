"""The trainer computes what the last release did, and carries on the runs that it wrote."""

import json
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from maple_data import open_dataset
from maple_train.config import TrainConfig
from maple_train.config_file import load_config
from maple_train.model.sampling import reconstruct
from maple_train.training.export import export, load_model
from maple_train.training.folder import open_snapshot
from maple_train.training.run import train
from tests.released import record

GOLDEN = json.loads((record.HERE / "golden-losses.json").read_text())


@pytest.fixture(autouse=True)
def _released_files(tmp_path, monkeypatch):
    with tarfile.open(record.HERE / "training-version-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def run(output, **sections):
    return train(TrainConfig.model_validate(record.settings(output, **sections)))


def assert_golden(output, case):
    """Other kinds of CPU round differently, by far less than this. Lines may gain keys."""
    for line, expected in zip(record.figures(output), GOLDEN[case], strict=True):
        assert {key: line.get(key) for key in expected} == {
            key: value if isinstance(value, str) else pytest.approx(value, rel=2e-4)
            for key, value in expected.items()
        }


@pytest.mark.parametrize("case", record.CASES)
def test_every_objective_and_kind_of_stage_gives_its_golden_losses(case):
    assert {line["stage"] for line in GOLDEN[case]} == {"warmup", "joint", "text", "sft"}
    assert_golden(run(case, **record.CASES[case]).output, case)


def test_a_released_run_that_was_stopped_half_way_resumes_to_the_golden_losses():
    result = run("stopped")
    assert (result.new_steps, result.finished) == (8, True)
    assert_golden("stopped", "masked")


def test_a_released_checkpoint_exports_samples_and_starts_another_run():
    assert export("stopped", "exported").step == 3
    stored = load_file("stopped/checkpoints/step-00000003/weights-00000.safetensors")
    for name, weight in AutoModelForCausalLM.from_pretrained("exported").named_parameters("llm"):
        assert torch.equal(weight, stored[name])

    dataset, (model, _) = open_dataset("pages"), load_model(open_snapshot("stopped"))
    assert reconstruct(model, dataset.vae, dataset[0]).hidden.any()

    start = {"start_from": "stopped/snapshots/step-00000002"}
    first = record.figures(run("later", model=start, stages=[{"kind": "joint", "steps": 1}]).output)[0]
    (then,) = (line for line in GOLDEN["masked"] if (line["event"], line["step"]) == ("validation", 2))
    assert first["val_loss_diff"] == pytest.approx(then["val_loss_diff"], rel=2e-4)


def test_every_released_config_key_is_read_and_keeps_its_value():
    def leaves(value, path=()):
        if not isinstance(value, dict | list):
            return {path: value}
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for name, item in items for key, leaf in leaves(item, (*path, name)).items()}

    # A run's config.yaml spells out every key.
    written = leaves(yaml.safe_load(Path("stopped/config.yaml").read_text()))
    assert written.items() <= leaves(load_config("stopped/config.yaml").model_dump(mode="json")).items()
