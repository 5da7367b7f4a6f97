"""Which of a model's arrays are trained, and the type that each is kept in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
from flax import nnx
from jaxtyping import Array

from act3d_jax.model.lora import Adapter, Linear, adapted

if TYPE_CHECKING:
    from act3d_jax.model.qwen import Qwen35

ADAPTER = ".adapter."


def by_name(tree: Any) -> dict[str, Any]:
    """Plain names, which keep stored checkpoints apart from the classes of Flax and Optax."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def filled[Tree](like: Tree, arrays: Mapping[str, Any]) -> Tree:
    """`like` with `arrays` in place of the leaves of the same names."""
    return jax.tree.map_with_path(lambda path, leaf: arrays.get(_name(path), leaf), like)


def trained(model: Qwen35) -> Qwen35:
    """The same tree with None in place of every frozen array."""
    names = by_name(model)
    if any(ADAPTER in name for name in names):
        fixed = [name for name in names if not name.endswith((f"{ADAPTER}down", f"{ADAPTER}up"))]
    else:
        fixed = [name for name in names if model.freeze_vision and name.startswith("visual.")]
    return filled(model, dict.fromkeys(fixed))


def frozen(model: Qwen35) -> dict[str, Any]:
    learning = by_name(trained(model))
    return {name: array for name, array in by_name(model).items() if name not in learning}


def adapter_names(name: str) -> list[str]:
    """The arguments of `adapted` that follow the array called `name`, should it have an adapter."""
    layer, _, last = name.rpartition(".")
    return [layer + ADAPTER + part for part in ("down", "up", "scale") if last == "kernel"]


def with_trained(model: Qwen35, weights: Qwen35) -> Qwen35:
    return filled(model, by_name(weights))


def in_compute_type(model: Qwen35) -> Qwen35:
    """A copy for inference, with equal results: only weights that every use would cast are narrowed."""
    cast = {
        name: array for name, array in by_name(model).items() if "kernel" in name or "embed_tokens" in name
    }
    return filled(model, {name: array.astype(model.dtype) for name, array in cast.items()})


def with_adapters(model: Qwen35, rank: int, alpha: float, key: Array) -> Qwen35:
    """New adapters, which change nothing yet, on every projection but the head and a frozen tower's."""
    model = filled(model, {})
    parts = [model.layers] if model.freeze_vision else [model.layers, model.visual]
    for number, layer in enumerate(layer for part in parts for layer in _linears(part)):
        layer.adapter = Adapter(layer.kernel, rank, alpha, jax.random.fold_in(key, number))
    return model


def merged(model: Qwen35) -> Qwen35:
    """The same function without adapters, given weights that are in the compute type."""
    model = filled(model, {})
    for layer in _linears(model):
        if layer.adapter is not None:
            weight = adapted(layer.kernel[...], *layer.adapter.arrays())
            layer.kernel, layer.adapter = layer.kernel.replace(weight.astype(model.dtype)), None
    return model


def _linears(module: Any) -> list[Any]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, Linear)]


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
