"""Cameras, scenes, rendering and the worker pool. Nothing here imports JAX."""
