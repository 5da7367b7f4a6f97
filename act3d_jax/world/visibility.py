"""The grounding test: whether a view shows any of the answer's boxes."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from act3d_jax.world.camera import Box, Camera, Lens

MIN_DEPTH = 0.05
# A box's centre lies inside its object, so a surface this close in front counts as the object.
OCCLUSION_MARGIN = 0.30

_CENTRE_AND_CORNERS = (
    (0.0, 0.0, 0.0),
    *((x, y, z) for x in (-0.5, 0.5) for y in (-0.5, 0.5) for z in (-0.5, 0.5)),
)


def sees_any_box(boxes: Iterable[Box], camera: Camera, lens: Lens, depth: np.ndarray) -> bool:
    """Whether the centre or a corner of a box is in the frame and not hidden. `depth` is the view's own."""
    right, down, forward = camera.axes
    eye_x, eye_y, eye_z = camera.eye
    focal, width, height = lens.focal, lens.width, lens.height
    for centre_x, centre_y, centre_z, size_x, size_y, size_z in boxes:
        for along_x, along_y, along_z in _CENTRE_AND_CORNERS:
            x = centre_x + along_x * size_x - eye_x
            y = centre_y + along_y * size_y - eye_y
            z = centre_z + along_z * size_z - eye_z
            ahead = x * forward[0] + y * forward[1] + z * forward[2]
            if ahead <= MIN_DEPTH:
                continue
            column = width / 2 + focal * (x * right[0] + y * right[1] + z * right[2]) / ahead
            row = height / 2 + focal * (x * down[0] + y * down[1] + z * down[2]) / ahead
            if 0 <= column < width and 0 <= row < height:
                # Depth runs along the view axis, and the margin along the ray.
                hidden_by = (ahead - depth.item(int(row), int(column))) * math.hypot(x, y, z) / ahead
                if hidden_by <= OCCLUSION_MARGIN:
                    return True
    return False
