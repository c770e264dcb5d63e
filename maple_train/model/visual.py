"""Every module that MAPLE adds to the language model."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from maple_data.vae import TILE
from maple_train.config import MarShape
from maple_train.model.diffusion import DiffusionHead
from maple_train.model.mar import MarStack


@dataclass(frozen=True)
class LatentSpace:
    """The VAE whose latents the visual modules read."""

    vae_sha256: str
    cell: int
    channels: int


class VisualModules(nn.Module):
    latent_mean: Tensor
    latent_std: Tensor
    embedding_size: Tensor

    def __init__(self, shape: MarShape, space: LatentSpace, causal: bool, llm_in: int, llm_out: int) -> None:
        super().__init__()
        self.space, self.causal = space, causal
        width, side = shape.width, TILE // space.cell
        self.embed = nn.Linear(space.channels, width)
        self.f_mar = MarStack(width, shape.heads, shape.encoder_layers, side, causal, fills=False)
        self.w_in = nn.Linear(width, llm_in, bias=False)
        self.w_out = nn.Linear(llm_out, width, bias=False)
        self.mask_vector = nn.Parameter(0.02 * torch.randn(width))
        self.g_mar = MarStack(width, shape.heads, shape.decoder_layers, side, causal, fills=True)
        self.head = DiffusionHead(space.channels, width, shape.head_width, shape.head_layers)
        nn.init.normal_(self.w_in.weight, std=width**-0.5)
        nn.init.normal_(self.w_out.weight, std=0.2 * llm_out**-0.5)
        # Content starts in the half of the width that the stacks' position code leaves free.
        nn.init.zeros_(self.embed.bias)
        nn.init.zeros_(self.embed.weight[: width // 2])
        nn.init.normal_(self.embed.weight[width // 2 :], std=space.channels**-0.5)
        self.register_buffer("latent_mean", torch.zeros(space.channels))
        self.register_buffer("latent_std", torch.ones(space.channels))
        self.register_buffer("embedding_size", torch.ones(()))

    def calibrate(self, mean: Tensor, std: Tensor, embedding_size: float) -> None:
        """Freeze the latents' statistics, and the root mean square of the LLM's token embeddings."""
        self.latent_mean.copy_(mean)
        # A channel that never varies would otherwise have its rounding errors blown up.
        self.latent_std.copy_(std.clamp(min=max(1e-3 * float(std.max()), 1e-6)))
        self.embedding_size.fill_(embedding_size)

    def standardise(self, latents: Tensor) -> Tensor:
        return (latents - self.latent_mean) / self.latent_std

    def restore(self, standardised: Tensor) -> Tensor:
        return standardised * self.latent_std + self.latent_mean
