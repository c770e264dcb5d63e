"""Config files: reading them with `extends` and overrides, checking them, and writing a starter."""

import glob
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from maple_core.errors import UsageError
from maple_core.settings import Section, apply_overrides, describe_mistakes, mistakes_error, read_yaml
from maple_core.textfiles import TABLE_SUFFIXES, content_suffix
from maple_train.config import TEXT_LAYER, ModelConfig, TrainConfig

DOCUMENT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".tex")
TEXT_SUFFIXES = DOCUMENT_SUFFIXES + TABLE_SUFFIXES


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> TrainConfig:
    """The config in a YAML file, or one UsageError that lists every mistake.

    A config is valid before its inputs exist. `check_config` looks for those.
    """
    values: dict[str, Any] = {}
    for layer in _layers(Path(path), set(), ()):
        _merge(values, layer)
    apply_overrides(values, overrides)
    mistakes = list(_conflicts(values))
    try:
        config = TrainConfig.model_validate(values)
        if not mistakes:
            return config
    except pydantic.ValidationError as error:
        # A list whose only item is faulty is also reported as empty, which would mislead.
        found = describe_mistakes(TrainConfig, error)
        mistakes[:0] = [
            line
            for line, item in zip(found, error.errors(), strict=True)
            if item["type"] != "too_short" or not item["input"]
        ]
    raise mistakes_error(str(path), [*mistakes, *_missing_inputs(values)])


def check_config(config: TrainConfig) -> None:
    """Raise a UsageError if settings contradict each other or a local input is missing."""
    values = config.model_dump(mode="json", exclude_defaults=True)
    if mistakes := [*_conflicts(values), *_missing_inputs(values)]:
        raise mistakes_error("The config", mistakes)


def local_matches(path: str) -> list[str]:
    """What a path or a glob names on this machine. A path that exists is never read as a pattern."""
    path = os.path.expanduser(path)
    return [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))


def is_hub_dataset(path: str) -> bool:
    """Whether a source of text is `user/name` or `hf://datasets/user/name[@revision]`, not files."""
    named = re.fullmatch(r"(hf://datasets/)?\w[\w.-]*/[\w.-]+(@[\w.-]+)?", path)
    return bool(named) and content_suffix(path) not in TEXT_SUFFIXES and not os.path.exists(path)


def _layers(path: Path, seen: set[Path], chain: tuple[Path, ...]) -> Iterator[dict[str, Any]]:
    """The files that `path` extends, then itself. One that is reached twice applies only the first time."""
    if path.resolve() in chain:
        raise UsageError(f"{path} extends itself. Break the circle of `extends` keys.")
    if path.resolve() in seen:
        return
    seen.add(path.resolve())
    values = read_yaml(path)
    for parent in _items(values.pop("extends", None)):
        yield from _layers(path.parent / str(parent), seen, (*chain, path.resolve()))
    yield values


def _merge(base: dict[str, Any], layer: Mapping[str, Any]) -> None:
    for key, value in layer.items():
        is_section = isinstance(getattr(TrainConfig.model_fields.get(key), "default", None), Section)
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            base[key] |= value
        elif value is not None or not is_section:  # A heading whose keys are all commented out.
            base[key] = value


def _items(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _paths(values: Mapping[str, Any], key: str) -> list[str]:
    sources = _items(_mapping(values.get("data")).get(key))
    paths = [source.get("path") if isinstance(source, dict) else source for source in sources]
    return [path for path in paths if isinstance(path, str)]


def _conflicts(values: Mapping[str, Any]) -> Iterator[str]:
    """Mistakes that span keys. They are read from raw values, so that a typo elsewhere cannot hide them."""
    model, data = _mapping(values.get("model")), _mapping(values.get("data"))
    if isinstance(values.get("model"), dict) and not (model.get("llm") or model.get("start_from")):
        yield "model.llm: is required, unless model.start_from names an earlier run."
    if TEXT_LAYER in _paths(values, "text") and not data.get("pages"):
        yield "data.text: 'pages' is the text layer of data.pages, which is not set. A folder is ./pages."
    for index, stage in enumerate(_items(values.get("stages"))):
        if not isinstance(stage, dict):
            continue
        kind = stage.get("kind")
        if (stage.get("steps") is None) == (stage.get("epochs") is None):
            yield f"stages.{index}: give exactly one of steps and epochs."
        if kind in ("warmup", "text", "sft") and stage.get("image_ratio", 2 / 3) != 2 / 3:
            yield f"stages.{index}.image_ratio: only a joint stage mixes images and text."
        if kind in ("warmup", "joint") and not data.get("pages"):
            yield f"data.pages: is required by stages.{index} ({kind})."
        if kind == "text" and not (data.get("text") or data.get("pages")):
            yield f"data.text: is required by stages.{index} (text)."
        if kind == "sft" and not data.get("sft"):
            yield f"data.sft: is required by stages.{index} (sft)."


def _missing_inputs(values: Mapping[str, Any]) -> Iterator[str]:
    for path in _paths(values, "pages"):
        if "://" not in path and not os.path.exists(os.path.expanduser(path)):
            yield f"data.pages: {path} does not exist. Make it with: maple-data build --pdfs DIR --out {path}"
    for key in ("text", "sft"):
        for path in _paths(values, key):
            elsewhere = "://" in path or is_hub_dataset(path) or (key, path) == ("text", TEXT_LAYER)
            if not elsewhere and not local_matches(path):
                yield f"data.{key}: no file matches {path}."


_STARTER = """\
# Train with: maple-train run {name}
# Any key can be set on the command line too, such as batch.tokens=4096 or stages.1.steps=200.

output: runs/maple  # config.yaml, metrics.jsonl, checkpoints/ and model/, a plain Hugging Face folder

model:
  llm: HuggingFaceTB/SmolLM2-135M  # any causal language model: a hub id or a folder
  mar: tiny  # the visual modules: tiny, small, base, large or huge
{model}
data:
  pages: maple-dataset  # made by maple-data build
  text: pages  # the pages' own text layer, which loses the layout of mathematics
  # To mix in real text, replace the line above with a list. A weight is a share of the tokens.
  # text:
  #   - {{path: pages, weight: 1}}
  #   - {{path: "notes/**/*.tex", weight: 1}}  # .txt, .md, .tex, JSONL (also compressed) or Parquet
  #   - {{path: HuggingFaceTB/finemath, subset: finemath-4plus, limit: 10000, weight: 2}}
  # sft: chats.jsonl  # rows with messages, or with a prompt and an answer

# warmup trains the visual modules through the frozen LLM; joint trains both, on images and text.
# text is the baseline without images; sft scores answers only. Each takes steps or epochs, and may set
# its own lr, visual_lr, warmup_steps and decay. image_ratio (2/3) is joint's share of image steps.
stages:
  - {{kind: warmup, steps: 40}}
  - {{kind: joint, steps: 80}}

# All that follows shows the defaults. To change one, remove its #.
# seed: 0
{sections}"""


def write_starter(path: str | Path) -> None:
    """Write a commented config that runs as it is. An existing file is never replaced."""
    headings = {name: field.default for name, field in TrainConfig.model_fields.items()}
    text = _STARTER.format(
        name=Path(path).name,
        model=_commented(ModelConfig(), skip=("llm", "mar")),
        sections="".join(
            f"\n{name}:\n{_commented(section)}"
            for name, section in headings.items()
            if isinstance(section, Section)
        ),
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"{path} already exists. Name another file, or delete that one first.") from None


def _commented(section: Section, skip: Sequence[str] = ()) -> str:
    lines = []
    for name, field in type(section).model_fields.items():
        if name not in skip:
            value = json.dumps(field.default).strip('"')
            lines.append(f"  # {name}: {value}  # {field.description}\n")
    return "".join(lines)
