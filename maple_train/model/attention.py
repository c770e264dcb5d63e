"""Attention that stays inside each of many packed sequences, and computes nothing between them."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from maple_train.data.sequences import Sequences


# Lengths change with every batch, and would make torch.compile trace each anew.
@torch.compiler.disable
def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, causal: bool, scale: float | None = None
) -> Tensor:
    """[T, heads, d] from `query` [T, heads, d], and `key` and `value` with as many heads or a divisor."""
    device = query.device
    if torch.is_autocast_enabled(device.type):
        query, key, value = (part.to(torch.get_autocast_dtype(device.type)) for part in (query, key, value))
    repeats, size = query.shape[1] // key.shape[1], query.shape[2]
    if device.type == "cuda":
        if repeats > 1:  # Several CUDA kernels take no grouped heads, and the fallback holds T x T scores.
            key, value = (part[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2) for part in (key, value))
        if (
            _has_flash(device)
            and query.element_size() == 2
            and size % 8 == 0
            and value.shape[2] == size <= 256
        ):
            bounds, longest, window = sequences.bounds, max(sequences.lengths), (-1, 0 if causal else -1)
            output = varlen_attn(
                query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=window
            )
            assert isinstance(output, Tensor)
            return output
    grouped, outputs = key.shape[1] != query.shape[1], []
    for piece in zip(
        *(part[None].split(sequences.lengths, dim=1) for part in (query, key, value)), strict=True
    ):
        q, k, v = (part.transpose(1, 2) for part in piece)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped)
        outputs.append(attended.transpose(1, 2))
    return (torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]).squeeze(0)


@functools.cache
def _has_flash(device: torch.device) -> bool:
    return (
        torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device)[0] >= 8
    )
