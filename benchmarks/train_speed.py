"""The trainer's speed and memory beside transformers.Trainer, on the same tokens, precision and cores.

    python benchmarks/train_speed.py DATASET

Each arm runs in a process of its own, one after the other. The trainer's arms are real runs, timed by their
metrics.jsonl. The first steps of every arm warm it up and are not counted.
"""

import argparse
import contextlib
import json
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ARMS = ("text", "packed", "joined", "image", "bare")


def make_config(options: argparse.Namespace, kind: str, output: Path) -> Any:
    from maple_train.config import TrainConfig

    stage = {"kind": "text"} if kind == "text" else {"kind": "joint", "image_ratio": 1}
    return TrainConfig.model_validate(
        {
            "output": output,
            "model": {"llm": options.model, "mar": "tiny"},
            "data": {"pages": options.dataset},
            "batch": {"tokens": options.tokens, "micro_tokens": options.tokens},
            "validation": {"fraction": 0, "samples": 0},
            "checkpoint": {"every": 10**6},
            "runtime": {"compile": options.compile, "deterministic": not options.nondeterministic},
            "stages": [stage | {"steps": options.warmup + options.steps}],
        }
    )


def run_maple(options: argparse.Namespace, kind: str, folder: Path) -> dict[str, float]:
    from maple_train.data.planner import mean_step_tokens
    from maple_train.training.folder import open_run
    from maple_train.training.plan import make_plan
    from maple_train.training.run import train

    config = make_config(options, kind, folder / "run")
    lines = open_run(train(config).output).metrics()[options.warmup :]
    seconds = sum(line["step_tokens"] / line["tokens_per_s"] for line in lines)
    filled = mean_step_tokens(make_plan(config).stages[0].inputs.training[kind], config.seed, options.tokens)
    return {
        "seconds": seconds,
        "tokens": sum(line["step_tokens"] for line in lines),
        "memory": 1e9 * lines[-1]["memory_gb"],
        "waiting": sum(line["data_wait_s"] for line in lines) / seconds,
        "unfilled": 1 - filled / options.tokens,
    }


def planned_batches(config: Any) -> list[list[Any]]:
    """The very micro-batches that the trainer's own arm takes, step by step."""
    from maple_train.training.plan import make_plan
    from maple_train.training.stage import make_feed

    plan = make_plan(config)
    with contextlib.closing(make_feed(plan, 0).steps(config.stages[0], plan.stages[0].steps, {})) as steps:
        return [[micro.batch for micro in step.micro_batches] for step in steps]


def run_trainer(options: argparse.Namespace, apart: bool, folder: Path) -> dict[str, float]:
    """With `apart`, position ids keep documents from seeing each other, as they are kept in this trainer."""
    import torch
    import transformers

    from maple_train.training.metrics import peak_memory
    from maple_train.training.world import local_world

    config = make_config(options, "text", folder / "run")
    world, rows, ends = local_world(config.runtime), [], []
    for (batch,) in planned_batches(config):
        positions = {"position_ids": batch.sequences.positions} if apart else {}
        rows.append({"input_ids": batch.ids, "labels": batch.ids, **positions})

    def clock(*_: Any, **__: Any) -> None:
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        ends.append(time.perf_counter())

    timer = transformers.TrainerCallback()
    timer.on_step_end = clock
    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        per_device_train_batch_size=1,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        learning_rate=1e-5,
        bf16=world.dtype == torch.bfloat16,
        fp16=world.dtype == torch.float16,
        use_cpu=world.device.type == "cpu",
        torch_compile=options.compile,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    llm = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, use_cache=False
    )
    transformers.Trainer(llm, arguments, train_dataset=rows, callbacks=[timer]).train()
    return {
        "seconds": ends[-1] - ends[options.warmup - 1],
        "tokens": sum(len(row["input_ids"]) for row in rows[options.warmup :]),
        "memory": peak_memory(world.device),
    }


def run_bare(options: argparse.Namespace, folder: Path) -> dict[str, float]:
    """The LLM's layers alone on an image step's sequences: no output layer, no loss and no optimiser."""
    import torch

    from maple_train.data.sequences import to_device
    from maple_train.model.backbone import Backbone
    from maple_train.training.metrics import peak_memory
    from maple_train.training.pretrained import Pretrained
    from maple_train.training.world import local_world

    config = make_config(options, "image", folder / "run")
    world, steps = local_world(config.runtime), planned_batches(config)
    llm = Pretrained(options.model).load(torch.float32).to(world.device)
    backbone, width, ends = Backbone(llm), llm.get_input_embeddings().embedding_dim, []
    backbone.use("split")
    for (batch,) in steps:
        inputs = torch.randn(len(batch.fed), width, device=world.device).mul_(0.1).requires_grad_()
        with world.autocast():
            hidden = backbone.hidden_states(inputs, to_device(batch.sequences, world.device))
        hidden.float().square().mean().backward()
        llm.zero_grad()
        hidden[0, 0].item()  # Waits for the device.
        ends.append(time.perf_counter())
    groups = [group for (batch,) in steps for group in (batch.encoder_groups, batch.decoder_groups)]
    real = sum(2 * len(batch.fed) + len(batch.predicted) for (batch,) in steps)
    return {
        "seconds": ends[-1] - ends[options.warmup - 1],
        "tokens": sum(len(batch.fed) for (batch,) in steps[options.warmup :]),
        "memory": peak_memory(world.device),
        "mar_padding": 1 - real / sum(sum(group.sequences.lengths) for group in groups),
    }


def run_arm(options: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        if options.arm in ("text", "image"):
            figures = run_maple(options, options.arm, Path(scratch))
        elif options.arm == "bare":
            figures = run_bare(options, Path(scratch))
        else:
            figures = run_trainer(options, options.arm == "packed", Path(scratch))
    return figures | {"hardware": hardware()}


def hardware() -> str:
    import torch
    import transformers

    from maple_train.config import RuntimeConfig
    from maple_train.training.world import local_world

    world, cpu = (
        local_world(RuntimeConfig()),
        torch.cpu.get_capabilities().get("cpu_name", platform.machine()),
    )
    device = (
        torch.cuda.get_device_name()
        if torch.cuda.is_available()
        else f"{cpu}, {torch.get_num_threads()} threads"
    )
    precision = str(world.dtype).removeprefix("torch.")
    return f"{device}, {precision}, torch {torch.__version__}, transformers {transformers.__version__}"


def table(options: argparse.Namespace, arms: dict[str, Any]) -> str:
    names = {
        "text": "Text step",
        "packed": "`Trainer`, documents kept apart",
        "joined": "`Trainer`, documents seeing each other",
        "image": "Image step, `tiny` MAR",
        "bare": "Bare LLM on the image step's tokens",
    }
    text, image = arms["text"], arms["image"]
    lines = [
        f"{options.model}, {options.steps} timed step(s) of {options.tokens:,} tokens; {text['hardware']}",
        "",
        "| Arm | Tokens/s | Peak memory |",
        "|---|---|---|",
        *(
            f"| {names[name]} | {a['tokens'] / a['seconds']:,.0f} | {a['memory'] / 1e9:.2f} GB |"
            for name, a in arms.items()
        ),
        "",
        "| Measure | Result | Target |",
        "|---|---|---|",
    ]
    for name in ("packed", "joined"):
        lines += [
            f"| Text speed over {names[name]} | {arms[name]['seconds'] / text['seconds']:.2f} x | 1.2 or "
            "more |",
            f"| Text memory over {names[name]} | {text['memory'] / arms[name]['memory']:.2f} x | under 1 |",
        ]
    lines += [
        f"| Image step's time over the bare LLM's | {image['seconds'] / arms['bare']['seconds']:.2f} x | "
        "1.5 or less |",
        f"| Unfilled share of 100 steps, text / image | {text['unfilled']:.1%} / {image['unfilled']:.1%} | "
        "under 5% |",
        f"| Padding in the MAR stacks | {arms['bare']['mar_padding']:.1%} | under 15% |",
        f"| Waiting for data, text / image | {text['waiting']:.2%} / {image['waiting']:.2%} | under 2% |",
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dataset", help="made by maple-data build")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=2048, help="in a step")
    parser.add_argument("--steps", type=int, default=1, help="timed; raise it on a GPU")
    parser.add_argument("--warmup", type=int, default=1, help="steps before those, at least 1")
    parser.add_argument("--compile", action="store_true", help="in the text, image and Trainer arms")
    parser.add_argument("--nondeterministic", action="store_true", help="allow the kernels that Trainer uses")
    parser.add_argument("--arm", choices=ARMS, help="run this arm alone, and print its figures as JSON")
    options = parser.parse_args()
    if options.arm:
        print(json.dumps(run_arm(options)))
        return
    arms = {}
    for arm in ARMS:
        done = subprocess.run([sys.executable, *sys.argv, "--arm", arm], stdout=subprocess.PIPE, check=True)
        arms[arm] = json.loads(done.stdout)
    print(table(options, arms))


if __name__ == "__main__":
    main()
