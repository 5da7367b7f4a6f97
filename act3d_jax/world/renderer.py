"""Unlit frames and depth images of a scene, drawn on the CPU."""

from __future__ import annotations

import numpy as np

from act3d_jax.world.camera import Camera, Lens
from act3d_jax.world.drawing import draw
from act3d_jax.world.scene import Scene
from act3d_jax.world.view import View

# Nearer surfaces are not drawn. With this value, depth resolves 0.6 mm at 10 m. There is no far limit.
NEAR = 0.01


class Renderer:
    """Renders through one lens. A scene is uploaded on first use and stays until it is garbage collected."""

    def __init__(self, lens: Lens = Lens()) -> None:  # noqa: B008 - a Lens is immutable
        self.lens = lens

    def render(self, scene: Scene, camera: Camera) -> np.ndarray:
        """The frame, as uint8[height, width, 3]."""
        return self.view(scene, camera).frame

    def view(self, scene: Scene, camera: Camera, depth: bool = False) -> View:
        """The frame and, if asked for, its depth image."""
        frame, buffer = draw(scene, self.lens, self._world_to_clip(camera), depth)
        if buffer is None:
            return View(frame, None)
        # The buffer holds 1 - NEAR / depth, and exactly 1 where nothing was drawn.
        with np.errstate(divide="ignore"):
            return View(frame, np.divide(NEAR, np.subtract(1, buffer, out=buffer), out=buffer))

    def _world_to_clip(self, camera: Camera) -> np.ndarray:
        # Clip y points down the frame, so OpenGL's bottom-up rows come back top first and need no flip.
        right, down, forward = camera.axes
        eye_x, eye_y, eye_z = camera.eye
        rows = (
            (right, 2 * self.lens.focal / self.lens.width, 0.0),
            (down, 2 * self.lens.focal / self.lens.height, 0.0),
            (forward, 1.0, -2 * NEAR),
            (forward, 1.0, 0.0),
        )
        return np.array(
            [
                (scale * x, scale * y, scale * z, offset - scale * (x * eye_x + y * eye_y + z * eye_z))
                for (x, y, z), scale, offset in rows
            ],
            np.float32,
        )
