"""Latents rounded to multiples of a step. They stay float16, but take few values, so they compress."""

import functools

import numpy as np
from numpy.typing import NDArray

LATENT_STEP = 3 / 64
"""For page VAEs, whose channels have unit variance. A page then has under 256 values: a byte each."""
ZERO_CODE = 128
"""The integer code of 0. Nearly all codes are then from 0 to 255, so their high bytes compress away."""

_NO_CODE = np.iinfo(np.int16).min
_ALL_BITS = np.arange(2**16, dtype=np.uint16)


def round_latents(latents: NDArray[np.floating], step: float = LATENT_STEP) -> NDArray[np.float16]:
    """The nearest multiples of `step`. Values beyond about 32,000 steps stay as they are."""
    return _tables(step)[0].take(_bits(latents), mode="wrap")


def is_rounded(latents: NDArray[np.float16], step: float) -> bool:
    """Whether each value has a code."""
    return bool(to_codes(latents, step).min() > _NO_CODE)


def to_codes(latents: NDArray[np.float16], step: float) -> NDArray[np.int16]:
    """Integers that `from_codes` turns into exactly `latents`, if those are rounded."""
    return _tables(step)[1].take(_bits(latents), mode="wrap")


def from_codes(codes: NDArray[np.int16], step: float) -> NDArray[np.float16]:
    return _tables(step)[2].take(codes.view(np.uint16), mode="wrap")


def _bits(latents: NDArray[np.floating]) -> NDArray[np.uint16]:
    return latents.astype(np.float16, copy=False).view(np.uint16)


@functools.cache
def _tables(step: float) -> tuple[NDArray[np.float16], NDArray[np.int16], NDArray[np.float16]]:
    """For each float16, its rounded value and its code; for each code, its value.

    A look-up is several times faster than numpy's arithmetic in float16. Its "wrap" mode skips a
    check of bounds that no 16-bit index needs.
    """
    floats = _ALL_BITS.view(np.float16)
    # The arithmetic of zarr's FixedScaleOffset codec, so that plain zarr decodes the same bits.
    values = (_ALL_BITS.view(np.int16) / (1 / step) - ZERO_CODE * step).astype(np.float16)
    with np.errstate(invalid="ignore"):  # Some of the floats are NaN.
        nearest = np.rint(floats.astype(np.float64) / step) + ZERO_CODE
    in_range = np.abs(nearest) < -_NO_CODE
    codes = np.where(in_range, nearest, _NO_CODE).astype(np.int16)
    rounded = np.where(in_range, values[codes], floats)
    codes[rounded.view(np.uint16) != _ALL_BITS] = _NO_CODE
    return rounded, codes, values
