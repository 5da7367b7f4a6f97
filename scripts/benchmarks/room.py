"""A furnished room with as many triangles as a scan."""

from pathlib import Path

import numpy as np
import trimesh
from trimesh.visual import ColorVisuals

ROOM_EXTENTS = np.array([8.0, 6.0, 3.0])
FURNITURE = 31


def write_room(path: Path, triangles: int, rng: np.random.Generator) -> None:
    """Write a room that spans from the origin to `ROOM_EXTENTS`."""
    walls = trimesh.creation.box(bounds=[np.zeros(3), ROOM_EXTENTS])
    walls.invert()
    parts = [walls]
    for _ in range(FURNITURE):
        extents = rng.uniform(0.3, 1.2, 3)
        corner = rng.uniform(0, ROOM_EXTENTS - extents) * [1, 1, 0]
        parts.append(trimesh.creation.box(bounds=[corner, corner + extents]))

    # Each subdivision quadruples the triangles.
    subdivisions = round(np.log(triangles / sum(len(part.faces) for part in parts)) / np.log(4))
    for _ in range(subdivisions):
        parts = [part.subdivide() for part in parts]
    for part in parts:
        colours = rng.integers(40, 216, 3) + rng.integers(-20, 21, (len(part.vertices), 3))
        part.visual = ColorVisuals(part, vertex_colors=colours.astype(np.uint8))
    trimesh.util.concatenate(parts).export(path)
