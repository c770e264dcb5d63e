"""The page VAE as the build and the trainer use it: frozen, loaded from a folder."""

import copy
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from maple_core.atomic import write_atomically
from maple_data.vae.interface import NonFiniteLatents, VaeError
from maple_data.vae.locate import BUILT_IN, CONFIG, PAGE_KIND, PAGE_WEIGHTS
from maple_data.vae.page_network import AREA, CELL, PageNetwork, Shape

FORMAT_VERSION = 1

# Matrix kernels are chosen by shape and round differently, so every call has the same shape.
# Colour cells are few on most pages, and a smaller chunk wastes less on padding.
_GREY_CHUNK, _COLOUR_CHUNK, _GPU_CHUNK = 192, 96, 2048
_SAME_PIXEL = np.arange(1, 3 * AREA) % 3 > 0


class PageVae:
    """Encodes each 16 px cell on its own, so no latent holds ink from another cell."""

    cell = CELL
    per_cell = True

    def __init__(self, network: PageNetwork, device: str | torch.device = "cpu") -> None:
        """Freezes `network` in place."""
        self.network = network.eval().requires_grad_(False)
        self.channels = network.shape.channels
        self.to(device)

    @classmethod
    def load(cls, folder: str | Path = BUILT_IN, device: str | torch.device = "cpu") -> Self:
        """Read a folder that `save_network` or `maple-data fit-vae` wrote."""
        return cls(load_network(Path(folder)), device)

    def to(self, device: str | torch.device) -> Self:
        """Move the weights to `device` and return this VAE."""
        self.device = torch.device(device)
        self.network.to(self.device)
        self._encoders = self.network
        self._dtype = torch.float32
        if self.device.type == "cpu" and cpu_has_bf16():
            self._dtype = torch.bfloat16
            without_decoder = {id(self.network.decoder): None}
            self._encoders = copy.deepcopy(self.network, without_decoder).to(self._dtype)
        return self

    def encode(self, pixels: NDArray[np.uint8], mask: NDArray[np.bool_]) -> NDArray[np.float16]:
        """Latents [L, D], in raster order, of the cells of `pixels` [H, W, 3] in `mask`."""
        return self.encode_cells(cut_cells(pixels, mask))

    def encode_cells(self, cells: NDArray[np.uint8]) -> NDArray[np.float16]:
        """Latents [N, D] of RGB cells [N, 16, 16, 3]. Each depends on its own cell alone."""
        grey, pixels = _is_grey(cells), cells.reshape(-1, AREA, 3)
        latents = np.empty((len(cells), self.channels), np.float16)
        latents[grey] = self._run(self._encoders.encode_grey, pixels[grey, :, 0], _GREY_CHUNK)
        latents[~grey] = self._run(self._encoders.encode_colour, pixels[~grey].swapaxes(1, 2), _COLOUR_CHUNK)
        if not np.isfinite(latents).all():
            raise NonFiniteLatents(
                "The page VAE gave latents that are not finite. Its weights are damaged or its "
                "training diverged: fit it again, or use the built-in VAE."
            )
        return latents

    def decode_cells(
        self, latents: Tensor, pos_2d: Tensor | None = None, background: Tensor | None = None
    ) -> Tensor:
        """[L, D] -> [L, 3, 16, 16] in [-1, 1]. `pos_2d` and `background` are not needed."""
        ink: Tensor = self.network.decoder(latents.float().to(self.device))
        return (1 - 2 * ink.clamp(0, 1)).unflatten(2, (CELL, CELL))

    def _run(
        self, encoder: Callable[[Tensor], Tensor], levels: NDArray[np.uint8], chunk: int
    ) -> NDArray[np.float16]:
        if not len(levels):
            return np.empty((0, self.channels), np.float16)
        if self.device.type != "cpu":
            chunk = _GPU_CHUNK
        ink = np.zeros((len(levels) + -len(levels) % chunk, *levels.shape[1:]), np.uint8)
        np.invert(levels, out=ink[: len(levels)])
        # A caller's autocast would change the precision, and with it the latents.
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
            parts = torch.from_numpy(ink).to(self.device).split(chunk)
            latents = torch.cat([encoder(part.to(self._dtype).div_(255)) for part in parts])
            return latents[: len(levels)].half().cpu().numpy()


def cut_cells(pixels: NDArray[np.uint8], mask: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """[L, 16, 16, 3]: the cells that `mask` marks, in raster order."""
    rows, columns = mask.shape
    if pixels.shape != (rows * CELL, columns * CELL, 3) or pixels.dtype != np.uint8:
        raise ValueError(
            f"A mask of {rows} x {columns} cells needs uint8 pixels of shape "
            f"{(rows * CELL, columns * CELL, 3)}, not {pixels.dtype} of shape {pixels.shape}."
        )
    row, column = np.nonzero(mask)
    return pixels.reshape(rows, CELL, columns, CELL * 3)[row, :, column].reshape(-1, CELL, CELL, 3)


def _is_grey(cells: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """[N, 16, 16, 3] -> [N]. Comparing each byte with the next is far faster than slicing channels."""
    values = cells.reshape(-1, 3 * AREA)
    differs = values[:, 1:] != values[:, :-1]
    differs &= _SAME_PIXEL
    return np.asarray(~differs.any(axis=1))


def cpu_has_bf16() -> bool:
    """Whether this CPU multiplies in bfloat16 natively. Emulating it is slower than float32."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def save_network(network: PageNetwork, folder: Path) -> None:
    """Write a folder that `--vae` accepts. Weights are stored in float16."""
    weights = {name: value.detach().cpu().half() for name, value in network.state_dict().items()}
    config = {"_class_name": PAGE_KIND, "format_version": FORMAT_VERSION, **asdict(network.shape)}
    write_atomically(folder / PAGE_WEIGHTS, safetensors.torch.save(weights))
    write_atomically(folder / CONFIG, f"{json.dumps(config, indent=2)}\n")


def load_network(folder: Path) -> PageNetwork:
    """The float32 network in `folder`, on the CPU. Raises VaeError, naming what is wrong."""
    try:
        config = dict(json.loads((folder / CONFIG).read_bytes()))
        if config.pop("_class_name", None) != PAGE_KIND:
            raise ValueError(f'{CONFIG} does not say "_class_name": "PageVae"')
        version = config.pop("format_version", 0)
        if version > FORMAT_VERSION:
            raise VaeError(
                f"The page VAE in {folder} has format version {version}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade maple-pretrain."
            )
        sizes = {key: tuple(size) if type(size) is list else size for key, size in config.items()}
        weights = safetensors.torch.load((folder / PAGE_WEIGHTS).read_bytes())
        # On the meta device nothing is initialised, so the caller's random state is untouched.
        with torch.device("meta"):
            network = PageNetwork(Shape(**sizes))  # type: ignore[arg-type]
        network.load_state_dict({k: value.float() for k, value in weights.items()}, assign=True)
        if not all(value.isfinite().all() for value in network.parameters()):
            raise ValueError("some weights are not finite")
    except (OSError, ValueError, IndexError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise VaeError(
            f"Cannot load the page VAE in {folder}: {' '.join(str(error).split())[:300]}. It needs "
            f"{CONFIG} and {PAGE_WEIGHTS} as `maple-data fit-vae` wrote them: copy or fit it again."
        ) from error
    return network
