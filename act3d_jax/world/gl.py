"""Imports pyrender and PyOpenGL, repaired, and opens a software OpenGL context that needs no display."""

import ctypes
import os
from collections.abc import Generator
from contextlib import contextmanager
from functools import cache
from threading import Lock

from act3d_jax.errors import Act3dError

_INSTALL = (
    "On Debian or Ubuntu, run: sudo apt-get install libegl1 libgl1 libgl1-mesa-dri libglu1-mesa libxrender1"
)

# PyOpenGL reads both settings when it is first imported. Its checks cost more than drawing a small room.
os.environ["PYOPENGL_PLATFORM"] = "egl"
try:
    import OpenGL

    OpenGL.ERROR_CHECKING = OpenGL.ERROR_LOGGING = False
    # PyOpenGL 3.1.0 forgets to define the EGL checker when checking is off.
    from OpenGL.raw.EGL import _errors

    vars(_errors).setdefault("_error_checker", None)

    import pyrender
    from OpenGL import EGL, GL
    from OpenGL.arrays import ArrayDatatype
    from OpenGL.arrays.ctypesparameters import CtypesParameterHandler
    from pyrender import shader_program
    from pyrender.platforms import egl
except (ImportError, OSError, AttributeError) as error:
    raise Act3dError(f"Cannot load OpenGL ({error}). {_INSTALL}") from error

__all__ = ["GL", "current_context", "pyrender", "shader_program"]

# PyOpenGL 3.1.0 looks for this type under its old name, so every texture fails with "No array-type handler".
ArrayDatatype.getRegistry().register(CtypesParameterHandler(), [type(ctypes.byref(ctypes.c_int()))])

_lock = Lock()


@contextmanager
def current_context() -> Generator[None]:
    """Lends the process's one context to the calling thread."""
    with _lock:
        platform = _software_platform()
        platform.make_current()
        try:
            yield
        finally:
            # pyrender never releases a context, which locks every other thread out of it.
            _release(platform)


def _release(platform: egl.EGLPlatform) -> None:
    EGL.eglMakeCurrent(platform._egl_display, EGL.EGL_NO_SURFACE, EGL.EGL_NO_SURFACE, EGL.EGL_NO_CONTEXT)


@cache
def _software_platform() -> egl.EGLPlatform:
    try:
        # pyrender would take the first device, which on a GPU host is one that is training.
        device = next(device for device in egl.query_devices() if _is_software(device))
        platform = egl.EGLPlatform(1, 1, device)
        platform.init_context()
    except (StopIteration, AssertionError, RuntimeError, TypeError) as error:
        raise Act3dError(f"Cannot start Mesa's software renderer through EGL. {_INSTALL}") from error
    return platform


def _is_software(device: egl.EGLDevice) -> bool:
    extensions = egl._eglQueryDeviceStringEXT(device._display, EGL.EGL_EXTENSIONS)
    return b"EGL_MESA_device_software" in (extensions or b"")
