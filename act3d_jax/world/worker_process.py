"""The parent's end of one render worker: it starts the process, talks to it and replaces it."""

from __future__ import annotations

import os
import pickle
import socket
import subprocess
import sys
from threading import Lock

from act3d_jax.errors import Act3dError
from act3d_jax.staging import Staging
from act3d_jax.world.camera import Bounds, Lens
from act3d_jax.world.view import View

# A mesh's path; the eye and look-at point, or None to ask for the mesh's bounds; and whether depth is wanted.
Request = tuple[str, tuple[float, ...] | None, bool]
Reply = View | Bounds | Act3dError

# With LP_NUM_THREADS at 0, llvmpipe draws in the calling thread instead of handing each frame to another.
_ONE_THREAD = {"LP_NUM_THREADS": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class WorkerLost(Exception):
    """The process died or stalled. The message says which."""


class WorkerProcess:
    """One thread may call `exchange`; any may call `close`."""

    def __init__(self, lens: Lens, scene_cache_bytes: int, timeout: float, staging: Staging | None) -> None:
        self._arguments = (os.getpid(), lens.width, lens.height, scene_cache_bytes)
        self._staging = [str(staging.folder), str(staging.max_bytes)] if staging else []
        self._timeout = timeout
        self._lock = Lock()
        self._closed = False
        self._start()

    def exchange(self, requests: list[Request]) -> tuple[list[Reply], list[str]]:
        """The replies, and the scenes that the worker no longer holds. A lost worker is replaced."""
        try:
            self._socket.sendall(pickle.dumps(requests))
            return pickle.load(self._reader)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            with self._lock:
                status = self._stop()
                if not self._closed:
                    self._start()
            stalled = isinstance(error, TimeoutError)
            raise WorkerLost(
                f"gave no answer in {self._timeout:g} s" if stalled else f"died with status {status}"
            ) from error

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(self._timeout)
        self._reader = self._socket.makefile("rb", buffering=2**18)
        arguments = map(str, (theirs.fileno(), *self._arguments, *self._staging))
        # Not multiprocessing: a fork hangs once JAX or OpenGL is running, and a spawn re-imports __main__.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "act3d_jax.world.worker", *arguments],
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Out of reach of the terminal's Ctrl-C, even while it is still importing.
                start_new_session=True,
            )

    def _stop(self) -> int:
        self._process.kill()
        status = self._process.wait()
        self._reader.close()
        self._socket.close()
        return status
