"""A page VAE's config.json: the sizes of its layers. Imports no torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path

from safetensors import SafetensorError

from maple_data.vae.cells import AREA
from maple_data.vae.interface import VaeError

PAGE_KIND = "PageVae"
CONFIG, PAGE_WEIGHTS = "config.json", "model.safetensors"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Shape:
    """The sizes of the layers, as config.json records them."""

    channels: int = 64
    grey_widths: tuple[int, ...] = (256,)
    colour_widths: tuple[int, ...] = (256,)
    decoder_width: int = 384
    decoder_hidden: int = 432
    decoder_blocks: int = 7
    detail_rank: int = 96


def config_text(shape: Shape) -> str:
    config = {"_class_name": PAGE_KIND, "format_version": FORMAT_VERSION, **asdict(shape)}
    return f"{json.dumps(config, indent=2)}\n"


def read_shape(folder: Path) -> Shape:
    """The sizes that the page VAE in `folder` declares. Raises VaeError."""
    with explaining_load_errors(folder):
        config = dict(json.loads((folder / CONFIG).read_bytes()))
        if config.pop("_class_name", None) != PAGE_KIND:
            raise ValueError(f'{CONFIG} does not say "_class_name": "{PAGE_KIND}"')
        version = config.pop("format_version", 0)
        if version > FORMAT_VERSION:
            raise VaeError(
                f"The page VAE in {folder} has format version {version}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade maple-pretrain."
            )
        sizes = {key: tuple(size) if type(size) is list else size for key, size in config.items()}
        return Shape(**sizes)  # type: ignore[arg-type]


def weight_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """The name and shape of every tensor of a `PageNetwork`, to check a file without torch."""
    width, hidden, rank = shape.decoder_width, shape.decoder_hidden, shape.detail_rank
    biased = {"decoder.embed": (width, shape.channels), "decoder.stencil": (AREA, width)}
    biased["decoder.palette"] = (6, width)
    unbiased = {"decoder.to_detail": (rank, width), "decoder.detail": (3 * AREA, rank)}
    for block in range(shape.decoder_blocks):
        biased[f"decoder.blocks.{block}.up"] = (2 * hidden, width)
        biased[f"decoder.blocks.{block}.down"] = (width, hidden)
    encoders = {"grey": (AREA, *shape.grey_widths), "colour": (AREA + AREA // 2, *shape.colour_widths)}
    for name, widths in encoders.items():
        biased |= {f"{name}.hidden.{i}": (b, a) for i, (a, b) in enumerate(pairwise(widths))}
        biased[f"{name}.out"] = (shape.channels, widths[-1])
        unbiased[f"{name}.linear"] = (shape.channels, widths[0])
    biases: dict[str, tuple[int, ...]] = {f"{name}.bias": size[:1] for name, size in biased.items()}
    return {f"{name}.weight": size for name, size in (biased | unbiased).items()} | biases


@contextmanager
def explaining_load_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, IndexError, TypeError, RuntimeError, SafetensorError) as error:
        raise VaeError(
            f"Cannot load the page VAE in {folder}: {' '.join(str(error).split())[:300]}. It needs "
            f"{CONFIG} and {PAGE_WEIGHTS} as `maple-data fit-vae` wrote them: copy or fit it again."
        ) from error
