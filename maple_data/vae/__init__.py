"""Frozen VAEs that turn a page's cells into latents and back. Importing this imports no torch."""

from pathlib import Path

from maple_data.vae.interface import TILE, Encoder, NonFiniteLatents, Vae, VaeError, decode_page
from maple_data.vae.locate import PAGE_KIND, VaeFiles, locate_vae

__all__ = [
    "TILE",
    "Encoder",
    "NonFiniteLatents",
    "Vae",
    "VaeError",
    "VaeFiles",
    "decode_page",
    "load_encoder",
    "load_vae",
    "locate_vae",
]


def load_vae(name: str | Path, device: str = "cpu") -> Vae:
    """Load the VAE that `locate_vae` finds under `name`, frozen, on `device`."""
    found = locate_vae(name)
    _check_device(device)
    if found.kind == PAGE_KIND:
        from maple_data.vae.page import PageVae

        return PageVae.load(found.folder, device)

    from maple_data.vae.diffusers_vae import DiffusersVae

    return DiffusersVae(found, device)


def load_encoder(name: str | Path, device: str = "cpu", *, lossless: bool = False) -> Encoder:
    """Load the fastest encoder of the VAE `name` for `device`.

    A page VAE on the CPU runs in int8, without torch. Its latents differ from `load_vae`'s by about
    0.01, and `load_vae` decodes them. In every other case this returns `load_vae(name, device)`: with
    `lossless`, on a GPU, for a diffusers VAE, and for a fitted VAE that would be inaccurate in int8.
    """
    found = locate_vae(name)
    if found.kind == PAGE_KIND and device == "cpu" and not lossless:
        from maple_data.vae.int8_encoder import load_int8_encoder

        if encoder := load_int8_encoder(found.folder):
            return encoder
    return load_vae(found.hub or name, device)


def _check_device(device: str) -> None:
    import torch

    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise VaeError(
            f"The device '{device}' cannot be used ({cause}). Choose 'cpu', or a GPU that this"
            " build of torch can see, such as 'cuda'."
        ) from error
