"""The options of `maple-data build`. A `--config` file holds the same keys."""

import os
import re
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from maple_core.settings import Section
from maple_data.dataset.manifest import Format


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Location = Annotated[str, BeforeValidator(_path)]
Locations = Annotated[tuple[Location, ...], BeforeValidator(_listed)]


class BuildConfig(Section):
    """Options left at None are the existing dataset's, or the defaults for a new one."""

    pdfs: Locations
    """Folders, files, globs or URLs, or text files that list paths."""
    out: Location = "maple-dataset"

    # Fixed when a dataset is made.
    format: Format | None = None
    vae: Location | None = None
    max_tiles: Annotated[int, Field(ge=1, le=128)] | None = None
    """256 px tiles that a page may fill. Positions are 16-bit, which allows 128."""
    images: bool | None = None
    min_tokens: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    deduplicate: bool | None = None
    """Drop pages whose pixels equal another's."""
    decontaminate: Locations = ()

    # Free to change from one build to the next.
    metadata: Location | None = None
    password: Annotated[tuple[str, ...], BeforeValidator(_listed), Field(repr=False)] = ()
    limit: NonNegativeInt | None = None
    """Stop when the dataset accounts for this many pages."""
    retry_failed: bool = False
    strict: bool = False
    """The command exits with 3 if any file or page failed."""
    workers: PositiveInt | None = None
    device: str = "cpu"
    ray_address: str | None = None
    shard_pages: Annotated[int, Field(ge=1, le=10_000)] = 512
    page_timeout: Annotated[float, Field(gt=0, le=86_400)] = 60
    """Seconds to open a file, or to render a page."""
    page_memory_mb: Annotated[float, Field(ge=200)] = 2048
    max_file_mb: PositiveFloat = 4096
    max_file_pages: PositiveInt = 100_000
    max_image_megapixels: PositiveFloat = 1000

    @field_validator("pdfs", "out")
    @classmethod
    def _not_empty(cls, value: str | tuple[str, ...]) -> str | tuple[str, ...]:
        if not value or not all(value):
            raise ValueError("is empty. Give a path.")
        return value

    @field_validator("device")
    @classmethod
    def _known_device(cls, value: str) -> str:
        if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", value):
            raise ValueError(f"{value!r} is not a device. Choose from: cpu, cuda, cuda:N, mps.")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}).")
        if self.ray_address and ":" in self.device:
            raise ValueError("On a cluster Ray assigns the GPUs: use the device 'cuda', without a number.")
        return self
