"""The program that a render worker runs: it answers batches of requests until its socket closes."""

from __future__ import annotations

import gc
import os
import pickle
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from cachetools import LRUCache

from act3d_jax.errors import Act3dError
from act3d_jax.staging import Staging
from act3d_jax.world.camera import Camera, Lens
from act3d_jax.world.scene import Scene, load_scene
from act3d_jax.world.worker_process import Reply, Request

# What the Python objects and OpenGL's records of one part take, however few its triangles.
_PART_OVERHEAD = 16 * 2**10
_LARGE_SCENE = 4 * 2**20


def resident_bytes(scene: Scene) -> int:
    """About how much memory a scene takes once it has been drawn: its own arrays and OpenGL's copies."""
    textures = {id(part.texture): part.texture.nbytes for part in scene.parts if part.texture is not None}
    # OpenGL's copy of a texture has a fourth channel and mipmaps.
    total = 3 * sum(textures.values())
    for part in scene.parts:
        floats_per_corner = 7 if part.uv is None else 9
        total += part.vertices.nbytes + part.faces.nbytes + part.colours.nbytes
        total += 4 * floats_per_corner * part.faces.size + _PART_OVERHEAD
    return total


class SceneCache(LRUCache[str, Scene]):
    """Loads scenes on demand, and notes those it lets go. One that exceeds the budget is kept alone."""

    def __init__(self, budget: int, staging: Staging | None = None) -> None:
        budget = max(budget, 1)
        super().__init__(budget, getsizeof=lambda scene: min(resident_bytes(scene), budget))
        self.evicted: list[str] = []
        self._staging = staging

    def __missing__(self, key: str) -> Scene:
        self[key] = scene = load_scene(key, self._staging)
        if resident_bytes(scene) > _LARGE_SCENE:
            # trimesh's objects form cycles, and too few are made for the collector to run by itself.
            gc.collect()
        return scene

    def popitem(self) -> tuple[str, Scene]:
        path, scene = super().popitem()
        self.evicted.append(path)
        return path, scene


def _answer(request: Request, lens: Lens, scenes: SceneCache) -> Reply:
    path, pose, depth = request
    try:
        if pose is None:
            return scenes[path].bounds
        # Imported here so that missing OpenGL libraries reach the parent as an error, not as a dead worker.
        from act3d_jax.world.renderer import Renderer

        view = Renderer(lens).view(scenes[path], Camera(pose[:3], pose[3:]), depth)
    except Act3dError as error:
        return error if Path(path).name in str(error) else Act3dError(f"Cannot render {path}. {error}")
    # Pickle keeps the flag, and the parent hands one array to many readers.
    for array in view:
        if array is not None:
            array.flags.writeable = False
    return view


def _exit_with(parent: int) -> None:
    """A closed socket is not enough: the worker may be in the middle of a long load."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def main() -> None:
    # Both may go to a whole group of processes, and the trainer still needs frames to finish its step.
    for notice in (signal.SIGINT, signal.SIGTERM):
        signal.signal(notice, signal.SIG_IGN)
    descriptor, parent, width, height, budget = map(int, sys.argv[1:6])
    staging = Staging(Path(sys.argv[6]), float(sys.argv[7])) if sys.argv[6:] else None
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    lens, scenes = Lens(width, height), SceneCache(budget, staging)
    with suppress(EOFError, ConnectionError), socket.socket(fileno=descriptor) as channel:
        reader = channel.makefile("rb")
        while True:
            requests = pickle.load(reader)
            replies = [_answer(request, lens, scenes) for request in requests]
            touched = {*scenes.evicted, *(path for path, _, _ in requests)}
            scenes.evicted.clear()
            channel.sendall(
                pickle.dumps((replies, [path for path in touched if path not in scenes]), protocol=5)
            )


if __name__ == "__main__":
    main()
