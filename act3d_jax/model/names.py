"""The two-way table between our parameters and Hugging Face tensors."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from act3d_jax.model.architecture import LINEAR
from act3d_jax.model.qwen import Qwen35
from act3d_jax.model.tuning import ADAPTER, by_name

EMBEDDING, HEAD = "model.language_model.embed_tokens.weight", "lm_head.weight"

_RENAMES = (
    (r"\.(kernel|scale|embedding)$", ".weight"),
    (r"\.(in_proj_qkv|conv1d|qkv)\.\d\.", r".\1."),  # We hold q, k and v apart; the files join them.
    (r"^visual\.patch_embed\.", "visual.patch_embed.proj."),
    (r"^visual\.", "model.visual."),
    (r"^(embed_tokens|layers|norm)\.", r"model.language_model.\1."),
)


@dataclass(frozen=True)
class Source:
    """Where one of our arrays lies in the files."""

    names: tuple[str, ...]  # One tensor per stacked layer.
    stacked: bool
    transposed: bool
    shape: tuple[int, ...]  # Of our part of each tensor, as the files orient it.
    first_row: int


def sources(model: Qwen35) -> dict[str, Source]:
    """By our name, for every array but adapters. `model` may be abstract."""
    found, rows_taken = {}, Counter[str]()
    for ours, leaf in by_name(model).items():
        if ADAPTER in ours:
            continue
        names, stacked = _tensor_names(ours, leaf, model)
        transposed = ours.endswith(".kernel")
        shape = leaf.shape[1:] if stacked else leaf.shape
        shape = shape[::-1] if transposed else shape
        found[ours] = Source(names, stacked, transposed, shape, rows_taken[names[0]])
        rows_taken[names[0]] += shape[0]
    return found


def tensor_shapes(model: Qwen35) -> dict[str, tuple[int, ...]]:
    # The last part of a joined tensor comes last, and tells its full height.
    return {
        name: (source.first_row + source.shape[0], *source.shape[1:])
        for source in sources(model).values()
        for name in source.names
    }


def _tensor_names(name: str, leaf: Any, model: Qwen35) -> tuple[tuple[str, ...], bool]:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    if ".blocks." in name:
        return tuple(name.replace(".blocks.", f".blocks.{n}.") for n in range(leaf.shape[0])), True
    if match := re.search(r"\.layers\.(\d+)\.", name):
        shape, first = model.architecture.text, int(match[1])
        name = name.replace(
            ".mixer.", ".linear_attn." if shape.layer_types[first] == LINEAR else ".self_attn."
        )
        numbers = range(first, len(shape.layer_types), shape.period)
        return tuple(name.replace(match[0], f".layers.{n}.") for n in numbers), True
    return (name,), False
