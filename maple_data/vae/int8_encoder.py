"""The page VAE's encoder for builds on a CPU: int8, in onnxruntime, with no torch.

Its sums are of integers, so they are exact in any order. A cell's latent is therefore the same bit for
bit in every batch, and does not depend on which vector instructions the CPU has.
"""

import logging
from pathlib import Path

import cv2
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from maple_data.vae.cells import AREA, CELL, check_finite, cut_cells
from maple_data.vae.onnx_graph import DATA_TYPES, INPUT, MICROSOFT, OnnxGraph
from maple_data.vae.page_config import PAGE_WEIGHTS, Shape, explaining_load_errors, read_shape, weight_shapes
from maple_data.vae.quantise import FloatEncoder, Floats, QuantisedEncoder, calibration_cells, quantise

logger = logging.getLogger(__name__)

MAX_ERROR = 0.02
"""The largest root-mean-square error in the latents that int8 may cause. Latents have unit variance."""
_CALIBRATION_CELLS, _CHECK_CELLS = 2048, 256
_CHUNK = 1024  # Bounds the memory. It is also the most that OpenCV resizes without starting threads.

Levels = NDArray[np.uint8]


class Int8Encoder:
    """Encodes as `PageVae` does, within `error`."""

    cell = CELL
    per_cell = True
    error: float
    """The root-mean-square difference from the float latents, on synthetic cells not used to calibrate."""

    def __init__(self, weights: dict[str, NDArray[np.floating]], shape: Shape) -> None:
        self.channels = shape.channels
        grey = _float_encoder(weights, "grey", len(shape.grey_widths))
        colour = _float_encoder(weights, "colour", len(shape.colour_widths))
        features = _colour_features(calibration_cells(_CALIBRATION_CELLS + _CHECK_CELLS))
        check, calibration = features[:_CHECK_CELLS], features[_CHECK_CELLS:].astype(np.float64)
        grey_int8, colour_int8 = quantise(grey, calibration[:, :AREA]), quantise(colour, calibration)

        graph = OnnxGraph()
        self._grey = _LatentModel(graph, _add_encoder(graph, grey_int8, INPUT))
        graph = OnnxGraph()
        luma = graph.add("Slice", INPUT, *np.array([[0], [AREA], [-1]], np.int64))
        terms = _add_encoder(graph, grey_int8, luma) + _add_encoder(graph, colour_int8, INPUT)
        self._colour = _LatentModel(graph, terms)

        expected = grey.encode(check[:, :AREA].astype(np.float64)) + colour.encode(check.astype(np.float64))
        self.error = float(np.sqrt(np.mean(np.square(self._colour.run(check) - expected))))

    def encode(self, pixels: Levels, mask: NDArray[np.bool_]) -> NDArray[np.float16]:
        """Latents [L, D], in raster order, of the cells of `pixels` [H, W, 3] in `mask`."""
        return self.encode_cells(cut_cells(pixels, mask))

    def encode_cells(self, cells: Levels) -> NDArray[np.float16]:
        """Latents [N, D] of RGB cells [N, 16, 16, 3]. Each depends on its own cell alone."""
        latents = np.empty((len(cells), self.channels), np.float16)
        for start in range(0, len(cells), _CHUNK):
            chunk, out = cells[start : start + _CHUNK], latents[start : start + _CHUNK]
            red, green, blue = _planes(chunk)
            differences = ((red ^ green) | (blue ^ green)).view(np.uint64)  # Eight pixels at a time.
            coloured = np.bitwise_or.reduce(differences, axis=1) > 0
            if not coloured.all():
                out[~coloured] = self._grey.run(~green[~coloured])
            if coloured.any():
                out[coloured] = self._colour.run(_colour_features(chunk[coloured]))
        return check_finite(latents)


def load_int8_encoder(folder: Path) -> Int8Encoder | None:
    """The encoder of the page VAE in `folder`, or None if it needs the float encoder. Raises VaeError."""
    shape = read_shape(folder)
    with explaining_load_errors(folder):
        tensors = safetensors.deserialize((folder / PAGE_WEIGHTS).read_bytes())
        as_saved = {name: tuple(tensor["shape"]) for name, tensor in tensors if tensor["dtype"] == "F16"}
        # Anything unusual is left to the float encoder, which reads more types and explains any damage.
        if len(tensors) != len(as_saved) or as_saved != weight_shapes(shape):
            return None
        weights = {name: np.frombuffer(t["data"], "<f2").reshape(t["shape"]) for name, t in tensors}
        if not all(np.isfinite(value).all() for value in weights.values()):
            return None
    encoder = Int8Encoder(weights, shape)
    if encoder.error <= MAX_ERROR:
        return encoder
    logger.warning(
        "In int8 this page VAE's latents would be off by %.3f, above the limit of %g. "
        "It runs in floating point instead, which is slower and takes more memory.",
        encoder.error,
        MAX_ERROR,
    )
    return None


class _LatentModel:
    """A model that adds up `terms` as float16 latents."""

    def __init__(self, graph: OnnxGraph, terms: list[str]) -> None:
        self._session = graph.session(graph.add("Cast", graph.add("Sum", *terms), to=DATA_TYPES["float16"]))

    def run(self, inputs: Levels) -> NDArray[np.float16]:
        """[N, K] -> [N, D]. The model sees the cells as the pixels of one image with K channels."""
        latents: NDArray[np.float16] = self._session.run(None, {INPUT: inputs[None, None]})[0][0, 0]
        return latents


def _add_encoder(graph: OnnxGraph, encoder: QuantisedEncoder, inputs: str) -> list[str]:
    """Add `encoder` to `graph`, and return the float tensors whose sum is its latents."""
    unscaled, activations = (np.float32(1), np.uint8(0)), inputs
    for matrix, bias in encoder.hidden:
        # A 1 x 1 convolution is a matrix product, and onnxruntime's kernel for it is the faster one.
        kernel = (
            matrix.values.T[:, :, None, None].astype(np.int8),
            matrix.scales.astype(np.float32),
            np.int8(0),
        )
        operands = activations, *unscaled, *kernel, *unscaled, bias.astype(np.int32)
        activations = graph.add("QLinearConv", *operands, domain=MICROSOFT, channels_last=1)
    terms = [graph.add("Identity", encoder.bias.astype(np.float32))]
    for source, matrix in zip((activations, inputs, inputs), (encoder.out, *encoder.linear), strict=True):
        factors = matrix.values.astype(np.int8), np.float32(1), matrix.scales.astype(np.float32)
        terms.append(graph.add("MatMulIntegerToFloat", source, *factors, domain=MICROSOFT))
    return terms


def _planes(cells: Levels) -> Levels:
    """[N, 16, 16, 3] -> [3, N, AREA]."""
    planes = np.empty((3, len(cells), AREA), np.uint8)
    cv2.split(cells.reshape(-1, AREA, 3), list(planes))  # Given its outputs, OpenCV makes one copy less.
    return planes


def _colour_features(cells: Levels) -> Levels:
    """[N, 16, 16, 3] -> ink [N, 448]: each pixel's luma, then the RGB mean of each 2 x 2 block."""
    red, green, blue = _planes(cells)
    luma = (red.astype(np.uint16) + green + green + blue + 2) >> 2
    means = cv2.resize(cells.reshape(-1, CELL, 3), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return ~np.concatenate((luma.astype(np.uint8), means.reshape(len(cells), -1)), axis=1)


def _float_encoder(weights: dict[str, NDArray[np.floating]], name: str, depth: int) -> FloatEncoder:
    def tensor(key: str) -> Floats:
        return weights[f"{name}.{key}"].T.astype(np.float64)

    def on_features(matrix: Floats) -> Floats:
        """The network reads chroma as 2 (R - G) and 2 (B - G), which uint8 cannot hold. So read RGB."""
        luma, (red, blue) = matrix[:AREA], np.split(2 * matrix[AREA:], 2)
        rgb = np.stack((red, -red - blue, blue), axis=1).reshape(-1, matrix.shape[1])
        return np.concatenate((luma, rgb)) / 255

    hidden = [(tensor(f"hidden.{i}.weight"), tensor(f"hidden.{i}.bias")) for i in range(depth)]
    hidden[0] = on_features(hidden[0][0]), hidden[0][1]
    return FloatEncoder(
        hidden, tensor("out.weight"), on_features(tensor("linear.weight")), tensor("out.bias")
    )
