"""Programs written against the last release keep working: its imports, arguments, flags and keys."""

import json
import pkgutil

import pytest

from maple_data.config import BuildConfig
from tests.released import record

RELEASED = json.loads((record.HERE / "interface.json").read_text())


@pytest.mark.parametrize("name", RELEASED["imports"])
def test_a_released_name_imports_and_takes_its_released_arguments(name):
    before, now = RELEASED["imports"][name], record.describe(pkgutil.resolve_name(name))
    assert set(before.get("attributes", [])) <= set(now.get("attributes", []))

    old, new = before.get("parameters", {}), now.get("parameters", {})
    positional = [key for key, each in old.items() if each["kind"].startswith("POSITIONAL")]
    assert [key for key, each in new.items() if each["kind"].startswith("POSITIONAL")][
        : len(positional)
    ] == positional
    assert set(old) <= set(new)
    required = {key for key, each in new.items() if each["required"] and not each["kind"].startswith("VAR")}
    assert required <= {key for key, each in old.items() if each["required"]}


def test_every_released_flag_is_still_there():
    now = record.flags()
    lost = {command: set(flags) - set(now[command]) for command, flags in RELEASED["flags"].items()}
    assert not any(lost.values()), lost


def test_every_released_build_key_is_still_there():
    assert set(RELEASED["build_keys"]) <= set(record.config_keys(BuildConfig))
