"""Latents rounded to multiples of a step. They stay float16, but take few values, so they compress."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

LATENT_STEP = 3 / 64
"""For page VAEs, whose channels have unit variance. A page then has under 256 values: a byte each."""
ZERO_CODE = 128
"""The integer code of 0. Nearly all codes are then from 0 to 255, so their high bytes compress away."""

_ALL_BITS = np.arange(2**16, dtype=np.uint16)


def round_latents(latents: NDArray[np.floating], step: float = LATENT_STEP) -> NDArray[np.float16]:
    """The nearest multiples of `step`. Values beyond about 32,000 steps stay as they are."""
    return look_up(_tables(step)[0], _bits(latents))


def to_codes(latents: NDArray[np.float16], step: float) -> NDArray[np.int16] | None:
    """Integers that `from_codes` turns into exactly `latents`, or None if those are not rounded."""
    codes = look_up(_tables(step)[1], _bits(latents))
    return codes if codes.min() > np.iinfo(np.int16).min else None


def from_codes(codes: NDArray[np.int16], step: float) -> NDArray[np.float16]:
    return look_up(_tables(step)[2], codes.view(np.uint16))


def look_up(table: NDArray[Any], indexes: NDArray[np.unsignedinteger]) -> NDArray[Any]:
    """`table[indexes]`, in half of numpy's time: numpy first widens the indexes to 64 bits."""
    found: NDArray[Any] = pc.call_function("array_take", [_column(table), _column(indexes)]).to_numpy()
    return found.reshape(indexes.shape).copy()


def _column(values: NDArray[Any]) -> pa.Array:
    # Not pa.array, which would import pandas: a second of each worker's start.
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), values.size, buffers)


def _bits(latents: NDArray[np.floating]) -> NDArray[np.uint16]:
    return latents.astype(np.float16, copy=False).view(np.uint16)


@functools.cache
def _tables(step: float) -> tuple[NDArray[np.float16], NDArray[np.int16], NDArray[np.float16]]:
    """For each float16, its rounded value and its code; for each code, its value.

    A look-up is several times faster than numpy's arithmetic in float16.
    """
    floats, no_code = _ALL_BITS.view(np.float16), np.iinfo(np.int16).min
    # The arithmetic of zarr's FixedScaleOffset codec, so that plain zarr decodes the same bits.
    values = (_ALL_BITS.view(np.int16) / (1 / step) - ZERO_CODE * step).astype(np.float16)
    with np.errstate(invalid="ignore"):  # Some of the floats are NaN.
        nearest = np.rint(floats.astype(np.float64) / step) + ZERO_CODE
    in_range = np.abs(nearest) < -no_code
    codes = np.where(in_range, nearest, no_code).astype(np.int16)
    rounded = np.where(in_range, values[codes], floats)
    codes[rounded.view(np.uint16) != _ALL_BITS] = no_code
    return rounded, codes, values
