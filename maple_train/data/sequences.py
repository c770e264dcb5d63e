"""Sequences of different lengths laid end to end, which is how every batch here avoids padding."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map

Batch = TypeVar("Batch")


# Not a dataclass: torch.compile reads every field of those, and would trace each set of lengths anew.
class Sequences:
    """Where each of several sequences lies, when they are packed end to end. Make one with `Sequences.of`."""

    def __init__(self, lengths: list[int], bounds: Tensor, positions: Tensor) -> None:
        self.lengths = lengths
        """The number of tokens in each."""
        self.bounds = bounds
        """int32: each sequence's start, and then the total."""
        self.positions = positions
        """[T]: each token's place in its own sequence, from 0."""

    @classmethod
    def of(cls, lengths: Iterable[int]) -> Self:
        """Sequences of these lengths, in this order."""
        sizes = [int(length) for length in lengths]
        bounds = np.cumsum([0, *sizes])
        positions = np.arange(bounds[-1]) - np.repeat(bounds[:-1], sizes)
        return cls(sizes, torch.from_numpy(bounds.astype(np.int32)), torch.from_numpy(positions))


@dataclass(frozen=True)
class Groups:
    """Tokens that attend to each other without being adjacent: `tokens[order]` is `sequences`."""

    order: Tensor
    inverse: Tensor
    sequences: Sequences

    @classmethod
    def of(cls, labels: NDArray[np.integer]) -> Self:
        """Group tokens with equal `labels` [T], keeping their order within a group."""
        order = np.argsort(labels, kind="stable")
        lengths = np.unique(labels, return_counts=True)[1]
        return cls(torch.from_numpy(order), torch.from_numpy(np.argsort(order)), Sequences.of(lengths))


def to_device(batch: Batch, device: torch.device) -> Batch:
    """`batch` with every tensor in it, through dataclasses, tuples, lists and dicts, on `device`."""

    def move(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(device, non_blocking=True)
        if isinstance(value, Sequences) or dataclasses.is_dataclass(type(value)):
            return type(value)(**to_device(vars(value), device))
        return value

    return tree_map(move, batch)
