"""The method: the paper's Algorithms 1 and 2, and the losses of Algorithm 3.

The three objectives differ in which cells a batch feeds and predicts (data/page_layout.py), and here only
in what g_MAR is given. Losses are sums, which the loop divides by the counts of the whole step.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from maple_data.vae import Vae
from maple_train.data.page_layout import PageBatch
from maple_train.data.pixel_targets import PixelTargets
from maple_train.data.text import TextBatch
from maple_train.model.diffusion import denoise
from maple_train.model.maple import MapleModel
from maple_train.model.positions import pe_1d, pe_2d
from maple_train.model.visual import VisualModules


def page_to_latents(visual: VisualModules, batch: PageBatch) -> tuple[Tensor, Tensor]:
    """Algorithm 1, after the VAE: u [T, width], and ũ [T, E] at the size of the LLM's token embeddings."""
    tokens = batch.tokens
    z = visual.standardise(batch.latents.index_select(0, batch.fed))
    x = visual.embed(torch.where(tokens.rank[:, None] >= 0, z, 0))
    if visual.causal:  # Attention spans the page, where a place within the tile is ambiguous.
        x = x + pe_2d(tokens.xy, x.shape[1])
    u = visual.f_mar(x, tokens.slot, batch.encoder_groups)
    width = visual.w_in.out_features
    u_tilde = visual.w_in(u) + pe_1d(tokens.rank, width) + pe_2d(tokens.xy, width)
    return u, u_tilde * (visual.embedding_size / 2**0.5)


def hypothesize(model: MapleModel, u: Tensor, u_tilde: Tensor, batch: PageBatch) -> Tensor:
    """Algorithm 2: û = u + W_out f_θ(ũ), and from it g_MAR's condition [M, width] for each target."""
    visual, u_hat = model.visual, u
    if model.objective.use_llm:
        h = model.backbone.hidden_states(u_tilde, batch.sequences).float()
        u_hat = u + visual.w_out(F.rms_norm(h, h.shape[1:]))
    targets = batch.targets
    if visual.causal:
        return visual.g_mar(u_hat + pe_2d(targets.xy, u.shape[1]), targets.slot, batch.decoder_groups)
    queries = torch.cat([u_hat, visual.mask_vector.expand(len(targets.slot), -1)])
    return visual.g_mar(queries, torch.cat([batch.tokens.slot, targets.slot]), batch.decoder_groups)[len(u) :]


def conditions(model: MapleModel, batch: PageBatch) -> Tensor:
    return hypothesize(model, *page_to_latents(model.visual, batch), batch)


def image_losses(model: MapleModel, batch: PageBatch, vae: Vae) -> dict[str, Tensor]:
    """L_diff and L_pix, each summed over its cells."""
    visual = model.visual
    clean = visual.standardise(batch.latents.index_select(0, batch.predicted))
    loss, estimate = denoise(visual.head, clean, conditions(model, batch), batch.time, batch.noise)
    latents = batch.latents.index_copy(0, batch.predicted, visual.restore(estimate))
    errors = (_pixel_error(vae, latents, batch.latents, page) for page in batch.pixel_targets)
    return {"diff": loss.sum(), "pix": sum(errors, loss.new_zeros(()))}


def _pixel_error(vae: Vae, estimated: Tensor, true: Tensor, page: PixelTargets) -> Tensor:
    def decode(latents: Tensor) -> Tensor:
        cells = vae.decode_cells(latents.index_select(0, page.cells), page.pos_2d, page.background)
        return cells.index_select(0, page.scored).float()

    with torch.no_grad():
        target = decode(true) if page.pixels is None else page.pixels / 127.5 - 1
    return F.mse_loss(decode(estimated), target, reduction="sum") / target[0].numel()


def text_losses(model: MapleModel, batch: TextBatch) -> dict[str, Tensor]:
    """L_CE, summed over the scored tokens."""
    return {"ce": model.backbone.cross_entropy(batch.ids, batch.sequences, batch.scored, batch.labels)}
