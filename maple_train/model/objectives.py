"""Algorithms 1 and 2, at the path where release 0.1 documented them."""

from maple_train.objectives.diffusion import hypothesize, page_to_latents

__all__ = ["hypothesize", "page_to_latents"]
