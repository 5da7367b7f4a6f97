"""Train a vision-language model to answer questions about a 3D room by moving a camera through it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from act3d_jax.world.camera import Camera
    from act3d_jax.world.renderer import Renderer
    from act3d_jax.world.scene import load_scene

__all__ = ["Camera", "Renderer", "load_scene"]

# Imported on first use, so that code which only needs the model loads neither trimesh nor OpenGL.
_MODULE_OF = {"Camera": "camera", "Renderer": "renderer", "load_scene": "scene"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.world.{_MODULE_OF[name]}"), name)
