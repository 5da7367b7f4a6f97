"""Softmax attention's inner loops: plain JAX, and the library kernels that replace it on accelerators."""

from act3d_jax.model.kernels.choice import PLAIN, Kernels, choose_kernels

__all__ = ["PLAIN", "Kernels", "choose_kernels"]
