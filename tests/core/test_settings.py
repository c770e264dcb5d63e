from typing import Any, Literal

import pytest

from maple_core.errors import UsageError
from maple_core.settings import Section, apply_overrides, read_with_extends, validate


class Stage(Section):
    kind: Literal["warmup", "joint"]
    steps: int = 1


class Schedule(Section):
    warmup: int = 0
    decay: int = 0


class Optimizer(Section):
    lr: float = 1.0
    schedule: Schedule | None = None


class Config(Section):
    name: str
    passwords: tuple[str, ...] = ()
    options: dict[str, Any] = {}  # noqa: RUF012
    optimizer: Optimizer = Optimizer()
    stages: list[Stage] = []  # noqa: RUF012


def load(tmp_path, data, *overrides):
    (tmp_path / "c.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    values = read_with_extends(tmp_path / "c.yaml", Config)
    apply_overrides(values, overrides, Config)
    return validate(Config, values, "c.yaml")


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


@pytest.mark.parametrize(
    "text", ["1.50", "1e3", "1_000", "+5", "True", ".5", "9" * 5000], ids=lambda t: t[:9]
)
def test_a_text_key_keeps_what_was_typed(tmp_path, text):
    config = load(tmp_path, f"name: {text}\npasswords: [{text}]")
    assert (config.name, config.passwords) == (text, (text,))
    config = load(tmp_path, "passwords: [a]", f"name={text}", f"passwords.0={text}")
    assert (config.name, config.passwords) == (text, (text,))


@pytest.mark.parametrize(
    ("typed", "text"), [("**/*.tex", "**/*.tex"), ("run #2", "run #2"), ("'a: b'", "a: b")]
)
def test_an_override_of_a_text_key_needs_no_yaml_quoting(tmp_path, typed, text):
    assert load(tmp_path, "", f"name={typed}").name == text


def test_numbers_stay_numbers_where_the_model_does_not_ask_for_text(tmp_path):
    config = load(tmp_path, "name: &n 1.50\noptions: {a: *n, b: true}", "options.c=2")
    assert config.name == "1.50"
    assert [(type(v), v) for v in config.options.values()] == [(float, 1.5), (bool, True), (int, 2)]


def test_an_override_changes_one_use_of_an_alias(tmp_path):
    config = load(tmp_path, "name: a\nstages: [&s {kind: joint}, *s, {<<: *s, steps: 3}]", "stages.0.steps=2")
    assert [stage.steps for stage in config.stages] == [2, 1, 3]


def doubling(form):
    return "a0: &a0 {k: x}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {form.replace('@', f'*a{n}')}\n" for n in range(12)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (doubling("[@, @, @, @, @]"), "more than 100,000 values"),
        (doubling("{<<: [@, @, @, @, @]}"), "more than 100,000 values"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a,' * 500}]", "4,000,000 characters"),
        ("#" * 4_000_001, "over 4,000,000 characters"),
        ("a: " + "[" * 3000, "32 levels"),
        ("a: &a [*a]", "32 levels"),
        ("a: !!int x", "not valid YAML"),
        ("? [a]\n: b", "single word"),
        (f"name: [{'long, ' * 500}]", "name: should be a valid string"),
        ("".join(f"k{n}: 1\n" for n in range(500)), "and 461 more"),
    ],
    ids=range(10),
)
def test_a_config_past_the_limits_gets_a_short_message(tmp_path, text, message):
    with pytest.raises(UsageError, match=message) as error:
        load(tmp_path, text)
    assert len(str(error.value)) < 5000


def test_an_unknown_key_lists_the_keys_of_its_own_section(tmp_path):
    with pytest.raises(UsageError, match=r"optimizer\.kind: unknown key\. Choose from: lr, schedule\.$"):
        load(tmp_path, "name: a\noptimizer: {kind: adam}")


def test_extends_merges_at_every_depth_and_replaces_lists(tmp_path):
    (tmp_path / "base.yaml").write_text(
        "name: a\npasswords: [x]\noptimizer: {schedule: {warmup: 1, decay: 2}}"
    )
    config = load(tmp_path, "extends: base.yaml\npasswords: [y]\noptimizer: {schedule: {decay: 3}}")
    assert (config.passwords, config.optimizer.schedule) == (("y",), Schedule(warmup=1, decay=3))
    assert load(tmp_path, "extends: base.yaml\noptimizer:").optimizer.schedule.decay == 2
    assert load(tmp_path, "extends: base.yaml\noptimizer: {schedule: null}").optimizer.schedule is None


def test_extends_refuses_circles_and_endless_chains(tmp_path):
    with pytest.raises(UsageError, match="extends itself"):
        load(tmp_path, "extends: c.yaml")
    for number in range(101):
        (tmp_path / f"{number}.yaml").write_text(f"extends: {number + 1}.yaml")
    with pytest.raises(UsageError, match="more than 100 files"):
        load(tmp_path, "extends: 0.yaml")
