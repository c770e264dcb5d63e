"""Does the image objective learn from context? Held-out L_diff against a head that is given none.

    python benchmarks/learning.py DATASET --out DIR

Every arm trains on the same batches with the same optimiser, and is scored on the same held-out documents,
masks and noise. The runs are kept in DIR, so the command resumes.
"""

import argparse
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from maple_train.config import BatchConfig, TrainConfig, ValidationConfig
from maple_train.data.sequences import to_device
from maple_train.model.diffusion import DiffusionHead, denoise
from maple_train.model.maple import MapleModel
from maple_train.objectives.diffusion import DiffusionObjective, hypothesize, page_to_latents
from maple_train.objectives.layout import PageBatch
from maple_train.training.export import load_model
from maple_train.training.folder import open_snapshot
from maple_train.training.optimizer import rates_at
from maple_train.training.plan import make_plan
from maple_train.training.pretrained import Pretrained, save_pretrained
from maple_train.training.run import train
from maple_train.training.stage import make_feed
from maple_train.training.world import local_world

Condition = Callable[[PageBatch], Tensor]


def visual(model: MapleModel) -> DiffusionObjective:
    assert isinstance(model.objective, DiffusionObjective)
    return model.objective


def conditions(model: MapleModel, batch: PageBatch) -> Tensor:
    return visual(model).conditions(model, batch)


def backbone(options: argparse.Namespace) -> str:
    """The model, or a copy with only its first layers."""
    folder = options.out / "backbone"
    if options.layers and not folder.exists():
        source = Pretrained(options.model)
        llm = source.load()
        llm.base_model.layers, llm.config.num_hidden_layers = (
            llm.base_model.layers[: options.layers],
            options.layers,
        )
        save_pretrained(llm, source.tokenizer(), folder)
    return str(folder) if options.layers else options.model


def make_config(options: argparse.Namespace, name: str, **objective: object) -> TrainConfig:
    # A step of `next` or `literal` feeds every cell, where `masked` predicts over twice as many as it feeds.
    tokens = options.tokens * (2 if "kind" in objective else 1)
    return TrainConfig.model_validate(
        {
            "output": options.out / name,
            "model": {"llm": backbone(options), "mar": options.mar},
            "objective": objective,
            "data": {"pages": options.dataset},
            "batch": {"tokens": tokens},
            "validation": {"every": 10**6, "tokens": 1},
            "stages": [{"kind": "warmup", "steps": options.steps, "decay": "cosine"}],
        }
    )


def trained(config: TrainConfig, held_out_tokens: int) -> tuple[MapleModel, list[PageBatch]]:
    """The run's final model, and its held-out sequences, one to a batch."""
    device, plan = local_world(config.runtime).device, make_plan(config)
    if not (result := train(config)).finished:
        raise SystemExit(f"Stopped at step {result.step} of {result.output}. The same command resumes.")
    model, _ = load_model(open_snapshot(result.output), device)
    singly = {"batch": BatchConfig(micro_tokens=1), "validation": ValidationConfig(tokens=held_out_tokens)}
    feed = dataclasses.replace(make_feed(plan, 0), config=config.model_copy(update=singly))
    batches = [to_device(micro.batch, device) for micro in feed.validation("image")]
    model.backbone.check(device, plan.context)
    return model, [batch for batch in batches if isinstance(batch, PageBatch)]


def cell_losses(model: MapleModel, head: torch.nn.Module, batch: PageBatch, condition: Tensor) -> Tensor:
    clean = visual(model).standardise(batch.latents[batch.predicted])
    return denoise(head, clean, condition, batch.time, batch.noise)[0]


@torch.no_grad()
def sequence_losses(
    model: MapleModel, batches: Sequence[PageBatch], condition: Condition, head: torch.nn.Module
) -> Tensor:
    """[batches, 2]: each one's summed loss, and its number of cells."""
    rows = []
    for batch in batches:
        losses = cell_losses(model, head, batch, condition(batch))
        rows.append((float(losses.sum()), len(losses)))
    return torch.tensor(rows, dtype=torch.float64)


def without_context(config: TrainConfig, model: MapleModel) -> torch.nn.Module:
    """A fresh head of the same shape, trained as the run's was, on a condition that is always zero."""
    plan, shape, stage, settings = make_plan(config), config.model.mar, config.stages[0], config.optimizer
    device, steps = visual(model).latent_mean.device, plan.stages[0].steps
    torch.manual_seed(0)
    head = DiffusionHead(visual(model).setup.channels, shape.width, shape.head_width, shape.head_layers).to(
        device
    )
    optimizer = torch.optim.AdamW(head.parameters(), betas=settings.betas, weight_decay=settings.weight_decay)
    with contextlib.closing(make_feed(plan, 0).steps(stage, steps, {})) as feed:
        for step in feed:
            batches = [
                to_device(m.batch, device) for m in step.micro_batches if isinstance(m.batch, PageBatch)
            ]
            losses = [cell_losses(model, head, batch, nothing(model, batch)) for batch in batches]
            torch.cat(losses).mean().backward()
            torch.nn.utils.clip_grad_norm_(head.parameters(), settings.clip)
            optimizer.param_groups[0]["lr"] = rates_at(config, stage, step.number, len(steps))["visual_lr"]
            optimizer.step()
            optimizer.zero_grad()
    return head


def nothing(model: MapleModel, batch: PageBatch) -> Tensor:
    return batch.latents.new_zeros(len(batch.predicted), visual(model).embed.out_features)


def with_foreign_h(model: MapleModel, batch: PageBatch, others: Sequence[PageBatch]) -> Tensor:
    """The page's own u, with h computed from another page's latents laid out in this page's places."""
    # Batches come longest first, so the one half-way round is seldom a part of the same page.
    place = next(place for place, other in enumerate(others) if other is batch)
    pool = others[(place + len(others) // 2) % len(others)].latents
    foreign = dataclasses.replace(batch, latents=pool[torch.arange(len(batch.latents)) % len(pool)])
    return hypothesize(
        model, page_to_latents(visual(model), batch)[0], page_to_latents(visual(model), foreign)[1], batch
    )


def row(name: str, pages: Tensor, baseline: Tensor | None) -> str:
    """With a baseline on the same sequences, the change from it, and a 95% interval from resampling them."""
    loss = float(pages[:, 0].sum() / pages[:, 1].sum())
    if baseline is None:
        return f"| {name} | {loss:.4f} | |"
    draws = np.random.default_rng(0).integers(len(pages), size=(2000, len(pages)))
    low, high = np.quantile(
        pages[:, 0].numpy()[draws].sum(1) / baseline[:, 0].numpy()[draws].sum(1) - 1, [0.025, 0.975]
    )
    change = float(pages[:, 0].sum() / baseline[:, 0].sum()) - 1
    return f"| {name} | {loss:.4f} | {change:+.1%} ({low:+.1%} to {high:+.1%}) |"


def masked_rows(options: argparse.Namespace) -> list[str]:
    config = make_config(options, "masked")
    model, batches = trained(config, options.held_out_tokens)
    alone, _ = trained(make_config(options, "no-llm", use_llm=False), 1)
    head = visual(model).head
    blind = sequence_losses(
        model, batches, lambda batch: nothing(model, batch), without_context(config, model)
    )
    arms = {
        "`masked`": sequence_losses(model, batches, lambda batch: conditions(model, batch), head),
        "`masked`, h from another page": sequence_losses(
            model, batches, lambda b: with_foreign_h(model, b, batches), head
        ),
        "`masked`, trained with no LLM": sequence_losses(
            alone, batches, lambda b: conditions(alone, b), visual(alone).head
        ),
    }
    return [
        row(f"No context ({len(blind)} sequences)", blind, None),
        *(row(name, arm, blind) for name, arm in arms.items()),
    ]


def causal_rows(options: argparse.Namespace, kind: str) -> list[str]:
    model, batches = trained(make_config(options, kind, kind=kind), 3 * options.held_out_tokens)
    own = sequence_losses(model, batches, lambda b: conditions(model, b), visual(model).head)
    foreign = sequence_losses(model, batches, lambda b: with_foreign_h(model, b, batches), visual(model).head)
    return [row(f"`{kind}`", own, None), row(f"`{kind}`, h from another page", foreign, None)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dataset", help="made by maple-data build")
    parser.add_argument("--out", type=Path, required=True, help="where the runs are kept")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--layers", type=int, default=2, help="of the model that are kept; 0 for all")
    parser.add_argument("--mar", default="tiny")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--tokens", type=int, default=512, help="in a step")
    parser.add_argument("--held-out-tokens", type=int, default=24_000)
    parser.add_argument("--objectives", default="masked,next,literal")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("maple_train").setLevel(logging.INFO)
    rows = [
        line
        for kind in options.objectives.split(",")
        for line in (masked_rows(options) if kind == "masked" else causal_rows(options, kind))
    ]
    layers = f"the first {options.layers} layers of " if options.layers else ""
    print(
        f"{options.steps} steps of {options.tokens} tokens, `{options.mar}` MAR, through "
        f"{layers}{options.model}\n"
    )
    print("| Arm | Held-out L_diff | Against no context (95% interval) |\n|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
