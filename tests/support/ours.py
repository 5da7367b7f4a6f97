"""Short ways to load and compare this project's models."""

import jax
import numpy as np
from safetensors.numpy import load_file

from act3d_jax.model.exporting import write_weights
from act3d_jax.model.loading import abstract_model, load_weights
from act3d_jax.runtime.mesh import make_mesh
from tests.support.models import relative_error


def mesh_of(fsdp=1, tensor=1, data=1):
    return make_mesh(fsdp, tensor, jax.devices()[: data * fsdp * tensor])


def load(folder, mesh=None, dtype="float32", remat=True):
    return load_weights(folder, abstract_model(folder, dtype, remat), mesh or mesh_of())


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
