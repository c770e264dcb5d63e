"""Builds a small ONNX model in memory, and opens it in onnxruntime with telemetry off.

The `onnx` package could write the model, but importing it takes 1.7 CPU-seconds (version 1.24), several
times all the rest of an encoder's start. The field numbers below are those of its onnx.proto.
"""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

# onnxruntime reports to Microsoft unless this is set before it starts. Its API for that comes too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

INPUT = "input"
MICROSOFT = "com.microsoft"
"""The domain of onnxruntime's own operators."""
DATA_TYPES = {"float32": 1, "uint8": 2, "int8": 3, "int32": 6, "int64": 7, "float16": 10}
_IR_VERSION, _OPSET, _INT_ATTRIBUTE = 8, 17, 2


class OnnxGraph:
    """Operators that lead from one uint8 tensor, named INPUT, to one float16 tensor."""

    def __init__(self) -> None:
        self._fields: list[bytes] = []

    def add(
        self, operator: str, *inputs: str | NDArray[Any] | np.generic, domain: str = "", **ints: int
    ) -> str:
        """Add a node with integer attributes, and return its output's name. Arrays become constants."""
        names = [value if type(value) is str else self._constant(np.asarray(value)) for value in inputs]
        output = f"value{len(self._fields)}"
        attributes = [_message({1: name, 3: value, 20: _INT_ATTRIBUTE}) for name, value in ints.items()]
        self._fields.append(_field(1, _message({1: names, 2: output, 4: operator, 5: attributes, 7: domain})))
        return output

    def session(self, output: str) -> onnxruntime.InferenceSession:
        """A session that computes `output` on the calling thread."""
        ends = _message({2: "graph", 11: _tensor(INPUT, "uint8"), 12: _tensor(output, "float16")})
        opsets = [_message({1: "", 2: _OPSET}), _message({1: MICROSOFT, 2: 1})]
        model = _message({1: _IR_VERSION, 7: b"".join(self._fields) + ends, 8: opsets})
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        # Fusing operators could change the rounding from one version or CPU to the next.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_pattern = False  # It would keep a plan for every batch size.
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def _constant(self, array: NDArray[Any]) -> str:
        name = f"value{len(self._fields)}"
        tensor = {1: list(array.shape), 2: DATA_TYPES[array.dtype.name], 8: name, 9: array.tobytes()}
        self._fields.append(_field(5, _message(tensor)))
        return name


def _tensor(name: str, dtype: str) -> bytes:
    """A ValueInfoProto for a tensor of any shape."""
    return _message({1: name, 2: _field(1, _field(1, DATA_TYPES[dtype]))})


def _message(fields: dict[int, Any]) -> bytes:
    """A protobuf message from its values by field number. A list is a repeated field."""
    repeated = {number: value if isinstance(value, list) else [value] for number, value in fields.items()}
    return b"".join(_field(number, value) for number, values in repeated.items() for value in values)


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
