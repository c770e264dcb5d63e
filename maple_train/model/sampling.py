"""Looking into a model: cells generated from noise, and the embeddings that a page gives the LLM."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from maple_core.errors import MapleError
from maple_data.dataset import Page
from maple_data.vae import Vae, decode_page
from maple_train.model.maple import MapleModel
from maple_train.objectives.base import Objective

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
def reconstruct(model: MapleModel, vae: Vae, page: Page, seed: int = 0) -> Reconstruction | None:
    """Hide cells as the model's objective does, and generate them. None if the objective generates nothing.

    Under `next` and `literal` every cell is generated, each from the true cells that it may see.
    """
    generated = _objective_for(model, page).generate_cells(model, page, seed)
    return generated and draw_page(vae, page, *generated)


def draw_page(vae: Vae, page: Page, cells: Tensor, generated: Tensor) -> Reconstruction:
    latents, hidden = page.latents.astype(np.float32), np.zeros(len(page.latents), bool)
    latents[cells.tolist()], hidden[cells.tolist()] = generated.float().cpu().numpy(), True
    original, sampled = (
        decode_page(vae, values, page.pos_2d, page.background, page.size)
        for values in (page.latents, latents)
    )
    masked = original.copy()
    for top, left in (page.pos_2d[hidden].astype(int) * vae.cell).tolist():
        masked.paste(_HIDDEN_COLOUR, (left, top, left + vae.cell, top + vae.cell))
    return Reconstruction(original, masked, sampled, hidden, latents)


@torch.no_grad()
def patch_embeddings(model: MapleModel, page: Page, positions: bool = True) -> Tensor | None:
    """The inputs [T, E] that the whole page gives the LLM, on the CPU. None if the objective does not say."""
    embeddings = _objective_for(model, page).embed_cells(page, positions)
    return None if embeddings is None else embeddings.float().cpu()


def _objective_for(model: MapleModel, page: Page) -> Objective:
    assert model.objective is not None
    channels = model.objective.setup.channels
    if not len(page.latents) or page.latents.shape[1] != channels:
        raise MapleError(
            f"The page has {len(page.latents)} cells of {page.latents.shape[1]} values, and the model needs "
            f"at least one of {channels}. Choose a page of a dataset made with the run's VAE."
        )
    return model.objective
