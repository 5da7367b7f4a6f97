"""Lowering for an accelerator on a machine that has none."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.interpreters.mlir import ModuleContext
from jax.extend.backend import get_backend

KINDS = {"tpu": ("tpu", "TPU v6 lite"), "cuda": ("gpu", "NVIDIA H100 80GB HBM3")}  # As devices report them.


@contextmanager
def lowering_for(platform):
    """Within this, `jax.jit(f).trace(...).lower(lowering_platforms=(platform,))` works. Trace within it too.

    Only questions about the machine are answered falsely; the libraries still check shapes and types.
    """
    cpu = get_backend("cpu")
    # A host callback needs some client to hold it. Whoever can do without one, as Pallas can, gets none.
    patches = [
        mock.patch.object(ModuleContext, "get_backend", lambda _, optional=False: None if optional else cpu)
    ]
    if KINDS[platform][0] == "gpu":
        patches += [
            mock.patch.object(cudnn, "check_cudnn_version", lambda: 91900),
            mock.patch.object(cudnn, "check_compute_capability", lambda least: float(least) <= 9.0),
        ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


def lowered_text(platform, function, *arguments):
    with lowering_for(platform):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
