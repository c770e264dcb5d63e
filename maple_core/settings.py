"""YAML config files into pydantic models, with every mistake reported at once."""

import difflib
import re
import typing
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from maple_core.errors import MapleError, UsageError
from maple_core.terminal import counted
from maple_core.textfiles import read_text


class Section(pydantic.BaseModel):
    """Base of config models: immutable, and closed to unknown keys and non-finite numbers."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


Model = TypeVar("Model", bound=pydantic.BaseModel)


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, and leaves out YAML 1.1's surprises.

    `1e-4` is a number, `0100` is not octal, `12:30` is not base 60, and dates and `no` stay text
    (pydantic still reads `no` as false where a boolean is wanted).
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen: set[str] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _tag, _pattern, _first in (
    ("bool", r"true|True|TRUE|false|False|FALSE", "tTfF"),
    ("int", r"[-+]?(0|[1-9][0-9_]*)", "-+0123456789"),
    ("float", r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)", "-+.0123456789"),
):
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), list(_first))


def _parse(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise UsageError(f"{origin}{line} is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{origin} is not valid YAML: {error}") from None


def read_yaml(path: str | Path) -> dict[str, Any]:
    """The mapping in a YAML file; an empty file is an empty mapping."""
    try:
        text = read_text(path)
    except MapleError as error:
        raise UsageError(str(error)) from None
    # Text pasted from a web page is often indented with no-break spaces.
    text = re.sub(r"(?m)^[ \xa0]+|(?<=[:,-])\xa0+", lambda match: " " * len(match[0]), text)
    values = _parse(text, str(path))
    if values is None:
        return {}
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold `key: value` lines, but holds a {type(values).__name__}.")
    return values


def apply_overrides(values: dict[str, Any], overrides: Sequence[str]) -> None:
    """Apply `key.path=value` arguments in place. A number in the path indexes a list."""
    for override in overrides:
        path, equals, text = override.partition("=")
        if not equals or not path:
            raise UsageError(f"'{override}' is not of the form key.path=value.")
        *parents, last = re.sub(r"\[(\d+)\]", r".\1", path).split(".")
        node: Any = values
        for part in parents:
            key = _key(node, part, override)
            if isinstance(node, dict) and node.get(key) is None:
                node[key] = {}
            node = node[key]
        node[_key(node, last, override)] = _parse(text, f"The value in '{override}'")


def _key(node: Any, part: str, override: str) -> Any:
    if isinstance(node, dict):
        return part
    if not isinstance(node, list):
        raise UsageError(f"'{override}': {node!r} is a single value, so it has no '{part}'.")
    if not part.isdecimal() or int(part) >= len(node):
        raise UsageError(f"'{override}': '{part}' must be a position in a list of {len(node)}, from 0.")
    return int(part)


def validate(model: type[Model], values: Mapping[str, Any], origin: str) -> Model:
    """`values` as a `model`, or one UsageError that lists every mistake by key."""
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        raise mistakes_error(origin, describe_mistakes(model, error)) from None


def load_config(model: type[Model], path: str | Path, overrides: Sequence[str] = ()) -> Model:
    values = read_yaml(path)
    apply_overrides(values, overrides)
    return validate(model, values, str(path))


def mistakes_error(origin: str, mistakes: Sequence[str]) -> UsageError:
    return UsageError(f"{origin} has {counted(len(mistakes), 'mistake')}:", *(f"  {m}" for m in mistakes))


def nearest(word: str, names: Sequence[str]) -> str:
    """A sentence that offers the name closest to `word`, or all names if none is close."""
    close = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.6)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(names)}."


def describe_mistakes(model: type[pydantic.BaseModel], error: pydantic.ValidationError) -> list[str]:
    """One `key: what is wrong` line for each of pydantic's findings."""
    lines = []
    for item in error.errors():
        location, given = item["loc"], item["input"]
        if item["type"] == "extra_forbidden":
            problem = f"unknown key. {_suggest_key(model, location)}"
        elif item["type"] == "missing":
            problem = "is required."
        elif item["type"] == "literal_error":
            choices = re.findall(r"'([^']*)'", item["ctx"]["expected"])
            problem = f"{given!r} is not valid. {nearest(str(given), choices)}"
        elif item["type"] == "value_error":
            problem = str(item["ctx"]["error"])
        elif item["type"] == "model_type":
            problem = f"should hold `key: value` pairs, not {given!r}."
        else:
            problem = f"{item['msg'].removeprefix('Input ')}, not {given!r}."
        key = ".".join(str(part) for part in location)
        lines.append(f"{key}: {problem}" if key else problem)
    return lines


def _suggest_key(model: type[pydantic.BaseModel], location: tuple[int | str, ...]) -> str:
    word, section = str(location[-1]), model
    for part in location[:-1]:
        if part in section.model_fields:
            section = next(_sections(section.model_fields[str(part)].annotation), section)
    siblings = list(section.model_fields)
    elsewhere = [key for key in _all_keys(model) if key.rpartition(".")[2] == word]
    if elsewhere and not difflib.get_close_matches(word, siblings, cutoff=0.8):
        return "Did you mean " + " or ".join(f"'{key}'" for key in elsewhere) + "?"
    return nearest(word, siblings)


def _sections(annotation: Any) -> Iterator[type[pydantic.BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _sections(argument)


def _all_keys(model: type[pydantic.BaseModel]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield name
        for section in _sections(field.annotation):
            yield from (f"{name}.{key}" for key in _all_keys(section))
