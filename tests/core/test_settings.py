from typing import Literal

import pytest

from maple_core.errors import UsageError
from maple_core.settings import Section, load_config


class Stage(Section):
    kind: Literal["warmup", "joint"]
    steps: int = 1


class Optimizer(Section):
    lr: float = 1.0


class Config(Section):
    name: str
    optimizer: Optimizer = Optimizer()
    stages: list[Stage] = []  # noqa: RUF012


def load(tmp_path, data, *overrides):
    (tmp_path / "c.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_config(Config, tmp_path / "c.yaml", overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["no", "2026-01-02", "12:30", "0100", "é"])
def test_values_read_as_the_user_meant(tmp_path, encoding, name):
    config = load(tmp_path, f"name: {name}\r\noptimizer:\r\n\xa0\xa0lr: 1e-4\r\n".encode(encoding))
    assert (config.name, config.optimizer.lr) == (name, 0.0001)


def test_every_mistake_is_reported_with_its_key_and_the_nearest_name(tmp_path):
    with pytest.raises(UsageError) as error:
        load(tmp_path, "lr: 1\noptimiser: {}\nstages: [{kind: jiont, step: 3}, {kind: joint, steps: x}]")
    for expected in (
        "6 mistakes",
        "name: is required",
        "lr: unknown key. Did you mean 'optimizer.lr'?",
        "optimiser: unknown key. Did you mean 'optimizer'?",
        "stages.0.kind: 'jiont' is not valid. Did you mean 'joint'?",
        "stages.0.step: unknown key. Did you mean 'steps'?",
        "stages.1.steps: should be a valid integer",
    ):
        assert expected in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [("name: a\nname: b", "line 2.*twice"), ("a:\n\tb: 1", "spaces, not tabs"), ("- a", "key: value")],
)
def test_bad_yaml_names_its_cause(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, text)


def test_overrides_reach_into_sections_and_lists(tmp_path):
    config = load(tmp_path, "name: a\nstages: [{kind: joint}]", "optimizer.lr=3e-5", "stages.0.steps=9")
    assert (config.optimizer.lr, config.stages[0].steps) == (3e-5, 9)


@pytest.mark.parametrize("override", ["stages.1.steps=9", "name.x=1", "name"])
def test_an_override_that_cannot_apply_is_refused(tmp_path, override):
    with pytest.raises(UsageError, match=override):
        load(tmp_path, "name: a\nstages: [{kind: joint}]", override)
