"""Looking into a model: cells generated from noise, and the embeddings that a page gives the LLM."""

import sys
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from maple_core.errors import MapleError
from maple_data.dataset import Page
from maple_data.vae import Vae, decode_page
from maple_train.config import Objective
from maple_train.data.page_layout import PageBatch, Segment, pack_pages, split_page, tile_of_cells
from maple_train.data.planner import Draw, generator
from maple_train.data.sequences import to_device
from maple_train.model.diffusion import sample
from maple_train.model.maple import MapleModel
from maple_train.model.objectives import conditions, page_to_latents

_HIDDEN_COLOUR = (170, 190, 220)


@dataclass(frozen=True)
class Reconstruction:
    original: Image.Image
    """The true latents, decoded."""
    masked: Image.Image
    sampled: Image.Image
    hidden: NDArray[np.bool_]
    """[L]: the cells that were generated."""
    latents: NDArray[np.float32]
    """[L, D]: generated where hidden, and true elsewhere."""

    def side_by_side(self) -> Image.Image:
        width, height = self.original.size
        sheet = Image.new("RGB", (3 * width + 32, height), "grey")
        for place, image in enumerate((self.original, self.masked, self.sampled)):
            sheet.paste(image, (place * (width + 16), 0))
        return sheet


@torch.no_grad()
def reconstruct(model: MapleModel, vae: Vae, page: Page, seed: int = 0) -> Reconstruction:
    """Hide cells as the model's objective does, and generate them from noise.

    Under `next` and `literal` every cell is generated, each from the true cells that it may see.
    """
    return draw_page(vae, page, *generate_cells(model, page, seed))


def generate_cells(model: MapleModel, page: Page, seed: int) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """The `latents` and `hidden` of a Reconstruction."""
    visual, batch = model.visual, _whole_page(model, page, model.objective, model.context, seed)
    generated = visual.restore(sample(visual.head, conditions(model, batch), batch.noise[:, 0]))
    latents, hidden = page.latents.astype(np.float32), np.zeros(len(page.latents), bool)
    cells = batch.targets.rank.cpu().numpy()
    latents[cells], hidden[cells] = generated.cpu().numpy(), True
    return latents, hidden


def draw_page(
    vae: Vae, page: Page, latents: NDArray[np.float32], hidden: NDArray[np.bool_]
) -> Reconstruction:
    original, sampled = (
        decode_page(vae, values, page.pos_2d, page.background, page.size)
        for values in (page.latents, latents)
    )
    masked = original.copy()
    for top, left in (page.pos_2d[hidden].astype(int) * vae.cell).tolist():
        masked.paste(_HIDDEN_COLOUR, (left, top, left + vae.cell, top + vae.cell))
    return Reconstruction(original, masked, sampled, hidden, latents)


@torch.no_grad()
def patch_embeddings(model: MapleModel, page: Page, positions: bool = True) -> Tensor:
    """[L, E] on the CPU: ũ for each cell of the page, with none hidden. Without `positions`, W_in u."""
    visual = model.visual
    objective = Objective(kind="literal" if visual.causal else "masked", noise_draws=1)
    batch = _whole_page(model, page, objective, sys.maxsize, seed=0, hide=False)
    u, u_tilde = page_to_latents(visual, batch)
    embeddings = u_tilde if positions else visual.w_in(u) * visual.embedding_size
    return embeddings[: len(page.latents)].float().cpu()


def _whole_page(
    model: MapleModel, page: Page, objective: Objective, limit: int, seed: int, hide: bool = True
) -> PageBatch:
    space = model.visual.space
    if not len(page.latents) or page.latents.shape[1] != space.channels:
        raise MapleError(
            f"The page has {len(page.latents)} cells of {page.latents.shape[1]} values, and the model needs "
            f"at least one of {space.channels}. Choose a page of a dataset made with the run's VAE."
        )
    spans = split_page(0, np.bincount(tile_of_cells(page, space.cell)), objective, limit)
    segments = [Segment(page, span, generator(seed, Draw.VALIDATION, span.start), 0, hide) for span in spans]
    return to_device(pack_pages(segments, objective, space.cell), model.visual.latent_mean.device)
