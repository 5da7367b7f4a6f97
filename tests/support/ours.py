"""Short ways to load and compare this project's models."""

import jax
import numpy as np
from safetensors.numpy import load_file

from act3d_jax.model.architecture import Architecture
from act3d_jax.model.blueprint import abstract_model, new_adapters
from act3d_jax.model.exporting import write_weights
from act3d_jax.model.loading import load_weights
from act3d_jax.model.tuning import by_name, filled
from act3d_jax.runtime.mesh import make_mesh
from act3d_jax.runtime.schema import LoraSettings, ModelSettings
from tests.support.models import relative_error


def mesh_of(fsdp=1, tensor=1, data=1):
    return make_mesh(fsdp, tensor, jax.devices()[: data * fsdp * tensor])


def shapes_of(folder, dtype="float32", rank=0, **settings):
    return abstract_model(
        Architecture.read(folder), ModelSettings(dtype=dtype, **settings), LoraSettings(rank=rank)
    )


def load(folder, mesh=None, rank=0, **settings):
    like, mesh = shapes_of(folder, rank=rank, **settings), mesh or mesh_of()
    adapters = new_adapters(like, LoraSettings(rank=rank), jax.random.key(0), mesh)
    return filled(load_weights(folder, like, mesh), adapters)


def assert_gradients_match(ours, reference, scratch, tolerance=1e-4):
    """Tensor by tensor, against the `.grad` of a PyTorch model."""
    (scratch / "config.json").touch()
    write_weights(ours, scratch)
    named = load_file(scratch / "model.safetensors")
    assert named.keys() == dict(reference.named_parameters()).keys()
    errors = {name: relative_error(named[name], weight.grad) for name, weight in reference.named_parameters()}
    assert max(errors.values()) < tolerance, max(errors.items(), key=lambda item: item[1])


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def with_random_adapters(model):
    rng = np.random.default_rng(0)
    ups = {name: up for name, up in by_name(model).items() if name.endswith("adapter.up")}
    return filled(
        model, {name: up + rng.normal(0, 0.01, up.shape).astype(up.dtype) for name, up in ups.items()}
    )
