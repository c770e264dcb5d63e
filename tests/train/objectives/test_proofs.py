"""That the objectives cannot cheat, and that they learn through the LLM. All in fp32 and eval mode."""

import dataclasses

import numpy as np
import pytest
import torch

from maple_train.data.pages import Segment, tile_of_cells
from maple_train.data.sequences import Groups, Sequences
from maple_train.model.diffusion import denoise, sample
from maple_train.model.maple import MapleModel
from maple_train.objectives.diffusion import hypothesize, page_to_latents
from tests.train import tiny

CHANNELS = 4
CPU = torch.device("cpu")


def make_model(kind="masked", family="llama", attention=None, scramble=True, channels=CHANNELS, **objective):
    llm = tiny.make_llm(family, attention)
    visual = tiny.make_objective(channels, kind=kind, loss={"pix": 0}, **objective)
    visual.calibrate(np.zeros(channels), np.ones(channels), 0.02)
    model = MapleModel(llm, {"visual": visual}, "visual", 1024)
    if scramble:  # Weights that start at zero would hide a leak.
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.1 * torch.randn_like(parameter)
    model.backbone.check(CPU, 1024, allow_split=attention is None)
    return model


def page(seed, cells=14):
    return tiny.make_page(seed, CHANNELS, cells, tiles=(1, 2))


def pack(model, pages, seeds=None):
    return model.objective.lay_out(
        [
            Segment(one, one.pos_1d, tile_of_cells(one, 16), np.random.default_rng(seed))
            for seed, one in zip(seeds or range(len(pages)), pages, strict=True)
        ]
    )


def conditions(model, batch):
    return model.objective.conditions(model, batch)


def influence(model, batch):
    """bool [targets, cells]: where the Jacobian of a target's condition by a cell's latent is not zero."""
    latents = batch.latents.clone().requires_grad_()
    condition = conditions(model, dataclasses.replace(batch, latents=latents))
    # A random direction misses a non-zero block of the Jacobian with probability zero.
    rows = (condition * torch.randn_like(condition)).sum(1)
    return torch.stack([torch.autograd.grad(row, latents, retain_graph=True)[0].any(1) for row in rows])


def permitted(model, batch, pages):
    owner = torch.cat([torch.full((len(one.latents),), number) for number, one in enumerate(pages)])
    cell, target = torch.arange(len(owner)), batch.predicted[:, None]
    rule = {"masked": ~torch.isin(cell, target), "next": cell < target, "literal": cell <= target}
    return (owner == owner[target]) & rule[model.objective.options.kind]


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
@pytest.mark.parametrize("kind", ["masked", "next", "literal"])
def test_each_condition_depends_on_the_permitted_latents_and_on_no_other(kind, family):
    model, pages = make_model(kind, family), [page(0), page(1, 9)]
    batch = pack(model, pages)
    assert torch.equal(influence(model, batch), permitted(model, batch, pages))


def feed_a_hidden_cell(model, batch):
    fed = batch.fed.clone()
    fed[0] = batch.predicted[0]
    return dataclasses.replace(batch, fed=fed)


def join_the_pages_in_the_llm(model, batch):
    return dataclasses.replace(batch, sequences=Sequences.of([len(batch.fed)]))


def join_the_pages_in_the_encoder(model, batch):
    return dataclasses.replace(batch, encoder_groups=Groups.of(np.zeros(len(batch.fed), int)))


def leave_out_the_shift(model, batch):
    return dataclasses.replace(batch, fed=batch.predicted)


def let_the_decoder_look_ahead(model, batch):
    model.visual.g_mar.blocks[0].causal = False
    return batch


@pytest.mark.parametrize(
    ("kind", "sabotage"),
    [
        ("masked", feed_a_hidden_cell),
        ("masked", join_the_pages_in_the_llm),
        ("masked", join_the_pages_in_the_encoder),
        ("next", leave_out_the_shift),
        ("next", let_the_decoder_look_ahead),
        ("next", join_the_pages_in_the_llm),
    ],
)
def test_that_proof_fails_when_a_mask_is_broken_on_purpose(kind, sabotage):
    model, pages = make_model(kind), [page(0), page(1, 9)]
    batch = pack(model, pages)
    assert (influence(model, sabotage(model, batch)) & ~permitted(model, batch, pages)).any()


def test_the_llm_is_the_only_link_between_tiles():
    model, one = make_model(use_llm=False), page(0, 24)
    batch, tile = pack(model, [one]), torch.from_numpy(tile_of_cells(one, 16))
    same_tile = tile == tile[batch.predicted, None]
    assert torch.equal(influence(model, batch), permitted(model, batch, [one]) & same_tile)


@pytest.mark.parametrize(("attention", "packing"), [(None, "split"), ("sdpa", "mask"), ("eager", "mask")])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
@pytest.mark.parametrize("kind", ["masked", "next"])
@torch.no_grad()
def test_a_page_gives_the_same_output_alone_and_packed(kind, family, attention, packing):
    model, pages = make_model(kind, family, attention), [page(0, 40), page(1, 1), page(2, 25)]
    assert model.backbone.packing == packing
    packed = conditions(model, pack(model, pages))
    model.backbone.use("rows")
    alone = [conditions(model, pack(model, [one], [seed])) for seed, one in enumerate(pages)]
    torch.testing.assert_close(packed, torch.cat(alone), atol=2e-5, rtol=1e-4)


def losses(model, batch, condition):
    return denoise(model.visual.head, batch.latents[batch.predicted], condition, batch.time, batch.noise)[0]


def fit(model, make_page, steps, scored=lambda batch: slice(None)):
    """Train on pages that are never seen twice, and return 300 more."""
    groups = [{"params": model.visual.parameters(), "lr": 5e-3}, {"params": model.llm.parameters()}]
    optimizer = torch.optim.Adam(groups, 5e-4, betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        seeds = range(1000 + 12 * step, 1012 + 12 * step)
        batch = pack(model, [make_page(seed) for seed in seeds], seeds)
        losses(model, batch, conditions(model, batch))[scored(batch)].mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    model.requires_grad_(False)
    return pack(model, [make_page(seed) for seed in range(300)])


@pytest.mark.parametrize(("kind", "copies"), [("masked", False), ("next", False), ("literal", True)])
def test_on_independent_gaussian_latents_only_literal_gets_below_the_floor(kind, copies):
    # The velocity of a standard normal latent is standard normal, and independent of the noisy input.
    model = make_model(kind, scramble=False)
    batch = fit(model, page, steps=60)
    loss = losses(model, batch, conditions(model, batch)).mean()
    assert loss < 0.5 if copies else 0.98 < loss < 1.04


def riddle(seed):
    """Thirty cells of one tile hold the same standard normal value as a lone cell in each of three more."""
    positions = [(row, column) for row in (0, 1) for column in range(15)] + [(2, 16), (2, 32), (2, 48)]
    one = tiny.make_page(seed, 1, 1, tiles=(1, 4))
    return dataclasses.replace(one, pos_2d=np.array(positions), latents=one.latents[[0] * 33])


def lone_cell(batch):
    return batch.targets.rank >= 30


def test_an_answer_in_another_tile_is_found_through_the_llm_and_lost_with_another_pages_h():
    model = make_model(scramble=False, channels=1)
    for layer in model.llm.model.layers:  # A fresh LLM's attention carries far less than a trained one's.
        layer.self_attn.v_proj.weight.data *= 6
        layer.self_attn.o_proj.weight.data *= 6
    batch = fit(model, riddle, steps=150, scored=lone_cell)
    lone = lone_cell(batch)
    u, u_tilde = page_to_latents(model.visual, batch)
    _, foreign = page_to_latents(model.visual, dataclasses.replace(batch, latents=batch.latents.roll(33, 0)))
    own = hypothesize(model, u, u_tilde, batch)

    assert losses(model, batch, own)[lone].mean() < 0.85
    assert losses(model, batch, hypothesize(model, u, foreign, batch))[lone].mean() > 0.95
    # Sampling from noise alone finds the answer too. A sample that ignored it would be off by 2.
    generated = sample(model.visual.head, own[lone], batch.noise[lone, 0])
    assert (generated - batch.latents[batch.predicted][lone]).square().mean() < 1.5


def test_with_no_llm_an_answer_in_another_tile_stays_at_the_floor():
    model = make_model(scramble=False, channels=1, use_llm=False)
    batch = fit(model, riddle, steps=150, scored=lone_cell)
    assert 0.93 < losses(model, batch, conditions(model, batch))[lone_cell(batch)].mean() < 1.1
