"""Static int8 quantisation of a page VAE's encoder, from its weights and some synthetic cells.

Inputs and hidden activations are uint8. All the arithmetic here is in float64, whose differences between
machines are far too small to change a rounded weight, so every worker derives the same integers.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maple_data.vae.interface import PAGE_CELL as CELL

Floats = NDArray[np.float64]

MAX_WEIGHT = 63
"""CPUs without VNNI add pairs of products in int16. Larger weights would saturate that sum."""
_DAMPING = 1e-3


@dataclass(frozen=True)
class FloatEncoder:
    """A `CellEncoder`'s weights [inputs, outputs] and biases, scaled to read levels from 0 to 255."""

    hidden: list[tuple[Floats, Floats]]
    out: Floats
    linear: Floats
    bias: Floats

    def encode(self, inputs: Floats) -> Floats:
        activations = inputs
        for weights, bias in self.hidden:
            activations = np.maximum(activations @ weights + bias, 0)
        return activations @ self.out + inputs @ self.linear + self.bias


@dataclass(frozen=True)
class Int8Matrix:
    """Stands for `values * scales`, with values [inputs, outputs] and a scale for each output."""

    values: Floats
    """Whole numbers within ±MAX_WEIGHT."""
    scales: Floats

    @property
    def weights(self) -> Floats:
        return self.values * self.scales


@dataclass(frozen=True)
class QuantisedEncoder:
    """A hidden layer computes `round((x @ values + bias) * scales)`, clipped at 0, with a whole bias."""

    hidden: list[tuple[Int8Matrix, Floats]]
    out: Int8Matrix
    linear: tuple[Int8Matrix, Int8Matrix]
    """The linear path is the sum of these two, which gives it 14 bits."""
    bias: Floats


def quantise(encoder: FloatEncoder, inputs: Floats) -> QuantisedEncoder:
    """Round `encoder` so that its latents change as little as possible on cells like `inputs` [N, K]."""
    hidden, activations, steps = [], inputs, np.ones(inputs.shape[1])
    for weights, bias in encoder.hidden:
        matrix = _round_with_feedback(weights * steps[:, None], activations, np.abs(bias) / 2**24)
        whole_bias = np.rint(bias / matrix.scales)
        # 255 stands for the largest sum that any input can give, so that no cell is ever clipped.
        largest = np.maximum(255 * np.maximum(matrix.values, 0).sum(axis=0) + whole_bias, 255)
        hidden.append((Int8Matrix(matrix.values, 255 / largest), whole_bias))
        activations = np.rint(np.maximum(activations @ matrix.values + whole_bias, 0) * (255 / largest))
        steps = matrix.scales * largest / 255

    # The linear path is fitted last, by least squares, and cancels every error that is linear in the
    # inputs. So the output layer is rounded to suit only the rest of the activations.
    inverse = np.linalg.inv(_damped_covariance(inputs))
    nonlinear = activations - inputs @ (inverse @ (inputs.T @ activations))
    out = _round_with_feedback(encoder.out * steps[:, None], nonlinear)
    error = encoder.encode(inputs) - (activations @ out.weights + inputs @ encoder.linear + encoder.bias)
    linear = encoder.linear + inverse @ (inputs.T @ error)
    coarse = _round_to_nearest(linear)
    return QuantisedEncoder(hidden, out, (coarse, _round_to_nearest(linear - coarse.weights)), encoder.bias)


def calibration_cells(count: int) -> NDArray[np.uint8]:
    """[count, 16, 16, 3]: random strokes, as wide as those of type, in random pen and paper colours."""
    random = np.random.RandomState(0)  # Unlike Generator's, its numbers are the same in every numpy.
    offsets = np.arange(CELL)[:, None] - np.arange(CELL)
    blur = np.exp(-0.5 * (offsets / np.linspace(0.5, 2, 16)[:, None, None]) ** 2)
    blur /= np.linalg.norm(blur, axis=-1, keepdims=True)
    down, across = blur[random.randint(len(blur), size=(2, count))]
    noise = down @ random.standard_normal((count, CELL, CELL)) @ across
    threshold, sharpness = random.uniform(-0.3, 1.5, (count, 1, 1)), random.uniform(1, 3, (count, 1, 1))
    cover = np.clip((noise - threshold) * sharpness, 0, 1)
    paper, pen = random.uniform(0, 255, (2, count, 3, 1, 1))
    paper[random.uniform(size=count) < 0.5] = 255
    pen[random.uniform(size=count) < 0.4] = 0
    planes = [np.rint(paper[:, c] + (pen - paper)[:, c] * cover).astype(np.uint8) for c in range(3)]
    return np.stack(planes, axis=-1)


def _scales(weights: Floats) -> Floats:
    scales: Floats = np.maximum(np.abs(weights).max(axis=0), 1e-20) / MAX_WEIGHT
    return scales


def _round_to_nearest(weights: Floats) -> Int8Matrix:
    scales = _scales(weights)
    return Int8Matrix(np.rint(weights / scales), scales)


def _round_with_feedback(weights: Floats, inputs: Floats, least_scales: Floats | float = 0) -> Int8Matrix:
    """Round one input's weights at a time, and let later inputs make up for the error, as GPTQ does."""
    scales = np.maximum(_scales(weights), least_scales)
    factor = np.linalg.cholesky(np.linalg.inv(_damped_covariance(inputs)))
    values, errors = weights / scales, np.empty_like(weights)
    for i, row in enumerate(factor):
        wanted = values[i] - row[:i] @ errors[:i]
        values[i] = np.rint(wanted).clip(-MAX_WEIGHT, MAX_WEIGHT)
        errors[i] = (wanted - values[i]) / row[i]
    return Int8Matrix(values, scales)


def _damped_covariance(inputs: Floats) -> Floats:
    covariance: Floats = inputs.T @ inputs
    return covariance + np.diag(_DAMPING * covariance.diagonal() + 1)
