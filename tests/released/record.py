"""Records what a release offers and computes, for the tests in this folder to compare later code with.

Run it with the release's packages first on the path, and commit the files that it writes here:

    cd RELEASE_CHECKOUT && PYTHONPATH=. python PATH/TO/record.py

A recording is never made again from later code: that would hide the change that it is there to catch.
"""

import contextlib
import dataclasses
import importlib
import inspect
import json
import os
import signal
import sys
import tarfile
import tempfile
import typing
from pathlib import Path

import pydantic
import typer

HERE = Path(__file__).parent

# Every name that the release's README, manual or pipelines/ mention. Names in an `__all__` are added below.
DOCUMENTED = {
    "maple_core.errors": "MapleError UsageError",
    "maple_core.settings": "apply_overrides read_yaml validate",
    "maple_core.terminal": "JsonFlag command",
    "maple_core.textfiles": "read_rows",
    "maple_data.config": "BuildConfig",
    "maple_data.fit.material": "Reader",
    "maple_data.fit.patches": "Patches",
    "maple_data.fit.run": "fit_vae",
    "maple_data.fit.training": "Schedule train",
    "maple_data.pages.contamination": "load_questions",
    "maple_data.pages.foreground": "detect_foreground",
    "maple_data.pages.render": "render_page",
    "maple_data.typeset.sources": "find_files",
    "maple_data.vae.page": "save_network",
    "maple_data.vae.page_network": "PageNetwork Shape",
    "maple_train.analysis.report": "write_report",
    "maple_train.config": "TrainConfig",
    "maple_train.config_file": "is_hub_dataset load_config local_matches",
    "maple_train.evaluation.benchmarks": "load_benchmark task_names",
    "maple_train.evaluation.grader": "grade",
    "maple_train.evaluation.models": "find_models weights_id",
    "maple_train.evaluation.runner": "Options evaluate",
    "maple_train.model.objectives": "hypothesize page_to_latents",
    "maple_train.training.export": "export load_llm load_model",
    "maple_train.training.folder": "open_run open_snapshot",
    "maple_train.training.run": "Result dry_run train",
    "maple_train.training.step": "train_step",
}
PACKAGES = ("", ".build", ".dataset", ".hub", ".preview", ".typeset", ".vae")

CASES = {
    "masked": {},
    "next": {"objective": {"kind": "next"}},
    "literal": {"objective": {"kind": "literal"}},
    "ablations": {
        "objective": {"use_llm": False, "mask_ratio": 0.4, "noise_draws": 2, "pixel_tiles": 1},
        "loss": {"text": 0.5, "diff": 2, "pix": 1},
    },
    "lora": {"model": {"lora": {"rank": 2}}, "batch": {"micro_tokens": 70}, "seed": 3},
}
"""Changes to `settings`. Each case runs every kind of stage."""


def settings(output, **sections):
    """A config for the files in training-version-1.tar.xz, relative to where they are unpacked."""
    mar = {"width": 16, "heads": 2, "encoder_layers": 1, "decoder_layers": 1}
    values = {
        "output": output,
        "model": {"llm": "llm", "mar": mar | {"head_width": 16, "head_layers": 1}},
        "data": {"pages": "pages", "sft": "chats.jsonl", "cache": "cache"},
        "batch": {"tokens": 160},
        "optimizer": {"lr": 3e-3},
        "validation": {"samples": 0},
        "checkpoint": {"keep": 1},
        "runtime": {"device": "cpu", "precision": "fp32", "peak_tflops": 0.1},
        "stages": [
            {"kind": "warmup", "steps": 2},
            {"kind": "joint", "steps": 5, "decay": "cosine", "warmup_steps": 1},
            {"kind": "text", "steps": 2},
            {"kind": "sft", "steps": 2},
        ],
    }
    return values | {
        name: values.get(name, {}) | value if isinstance(value, dict) else value
        for name, value in sections.items()
    }


def figures(output):
    """A run's metrics, without those that depend on the clock or the machine."""
    clocked = ("tokens_per_s", "mfu", "memory_gb", "data_wait_s", "seconds")
    lines = map(json.loads, Path(output, "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key not in clocked} for line in lines]


def describe(value):
    """What a caller relies on: the parameters, and for a class its public attributes."""
    found = {}
    if inspect.isfunction(value) or (inspect.isclass(value) and not issubclass(value, BaseException)):
        found["parameters"] = {
            name: {"kind": each.kind.name, "required": each.default is each.empty}
            for name, each in inspect.signature(value).parameters.items()
        }
    if inspect.isclass(value):
        ours = [base for base in value.__mro__ if base.__module__.startswith("maple_")]
        names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
        names |= (
            {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        )
        found["attributes"] = sorted(name for name in names if not name.startswith(("_", "model_")))
    return found


def flags():
    found = {}
    for program in ("maple_data", "maple_train"):
        group = typer.main.get_command(importlib.import_module(f"{program}.cli").app)
        for name, command in group.commands.items():
            options = (each for each in command.params if each.param_type_name == "option")
            found[f"{program} {name}"] = sorted(
                flag for each in options for flag in each.opts + each.secondary_opts
            )
    return found


def config_keys(annotation, prefix=""):
    if inspect.isclass(annotation) and issubclass(annotation, pydantic.BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from config_keys(field.annotation, f"{prefix}{name}.")
    for argument in typing.get_args(annotation):
        yield from config_keys(argument, prefix)


def record_interface():
    from maple_data.config import BuildConfig

    names = {module: listed.split() for module, listed in DOCUMENTED.items()}
    names |= {f"maple_data{part}": importlib.import_module(f"maple_data{part}").__all__ for part in PACKAGES}
    imports = {
        f"{module}:{name}": describe(getattr(importlib.import_module(module), name))
        for module, listed in names.items()
        for name in listed
    }
    _write(
        "interface.json", {"imports": imports, "flags": flags(), "build_keys": list(config_keys(BuildConfig))}
    )


def record_training():
    import torch

    from maple_data.vae.page import save_network
    from maple_data.vae.page_network import PageNetwork, Shape
    from maple_train.config import TrainConfig
    from maple_train.training.run import train
    from tests.train import tiny

    torch.manual_seed(0)
    save_network(PageNetwork(Shape(4, (4,), (4,), 4, 4, 1, 2)), Path("vae"))
    tiny.save_dataset(Path("pages"), vae="vae")
    tiny.save_llm("qwen2", Path("llm"), hidden_size=16, intermediate_size=16)
    rows = [{"prompt": tiny.sentence(seed, 5), "answer": tiny.sentence(seed + 1, 3)} for seed in range(30)]
    tiny.save_rows(Path("chats.jsonl"), rows)
    golden = {
        name: figures(train(TrainConfig.model_validate(settings(name, **sections))).output)
        for name, sections in CASES.items()
    }
    _write("golden-losses.json", golden)

    def stop_in_the_joint_stage(event, arguments):
        if (
            event == "open"
            and "stopped/checkpoints/step-00000002/progress.json" in str(arguments[0])
            and armed
        ):
            armed.clear()
            os.kill(os.getpid(), signal.SIGTERM)

    armed = [True]
    sys.addaudithook(stop_in_the_joint_stage)
    assert train(TrainConfig.model_validate(settings("stopped"))).step == 3
    with tarfile.open(HERE / "training-version-1.tar.xz", "w:xz") as archive:
        for name in ("pages", "llm", "chats.jsonl", "stopped"):
            archive.add(name)


def _write(name, entries):
    """A line for each entry, or for each of its items."""
    lines = []
    for key, value in entries.items():
        pairs = value.items() if isinstance(value, dict) else ()
        items = [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in pairs] or map(json.dumps, value)
        start, end = "{}" if pairs else "[]"
        lines.append(f"{json.dumps(key)}: {start}\n " + ",\n ".join(items) + f"\n{end}")
    (HERE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_interface()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record_training()
