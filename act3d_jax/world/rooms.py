"""Seeded furnished rooms on two storeys, built from coloured boxes."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import trimesh

from act3d_jax.world.camera import Bounds, Box, Camera

type Colour = tuple[int, int, int]

HEIGHT = 2.4  # Of a storey.
STOREYS, PIECES_PER_STOREY = 2, 3
BACK_WALL = -0.4  # The camera starts at y = 0.
COLOURS: dict[str, Colour] = {
    "red": (215, 40, 40),
    "green": (40, 170, 60),
    "blue": (45, 75, 220),
    "yellow": (240, 215, 40),
    "purple": (160, 50, 190),
    "black": (35, 35, 40),
}
# Each part is a box: along the wall from the piece's middle, out from the wall, and up from the floor.
FURNITURE: dict[str, list[Box]] = {
    "sofa": [
        (0, 0.35, 0.22, 1.5, 0.7, 0.44),
        (0, 0.1, 0.62, 1.5, 0.2, 0.4),
        *((side, 0.45, 0.52, 0.16, 0.5, 0.16) for side in (-0.67, 0.67)),
    ],
    "table": [
        (0, 0.4, 0.72, 1.2, 0.7, 0.08),
        *((side, out, 0.34, 0.08, 0.08, 0.68) for side in (-0.54, 0.54) for out in (0.11, 0.69)),
    ],
    "wardrobe": [(0, 0.27, 1.0, 1.0, 0.54, 2.0)],
    "shelf": [
        *((side, 0.16, 0.85, 0.07, 0.32, 1.7) for side in (-0.47, 0.47)),
        *((0, 0.16, up, 0.87, 0.32, 0.07) for up in (0.1, 0.5, 0.9, 1.3, 1.66)),
    ],
    "lamp": [
        (0, 0.3, 0.03, 0.36, 0.36, 0.06),
        (0, 0.3, 0.65, 0.08, 0.08, 1.2),
        (0, 0.3, 1.4, 0.44, 0.44, 0.32),
    ],
    "picture": [(0, 0.03, 1.45, 1.0, 0.06, 0.6)],
    "cabinet": [(0, 0.22, 0.45, 0.7, 0.44, 0.9)],
    "clock": [(0, 0.04, 1.6, 0.36, 0.08, 0.36)],
}

_CUBE = trimesh.creation.box()
_CORNERS, _FACES = np.asarray(_CUBE.vertices), np.asarray(_CUBE.faces)
# The renderer has no lights, so shading is painted on.
_SHADES = np.abs(_CUBE.face_normals) @ (0.85, 0.72, 1.0)


@dataclass(frozen=True)
class Piece:
    kind: str
    colour: str
    storey: int
    parts: tuple[Box, ...]
    box: Box


@dataclass(frozen=True)
class Room:
    bounds: Bounds
    start: Camera
    pieces: tuple[Piece, ...]
    wall_colour: Colour
    floor_colour: Colour

    def save(self, path: Path) -> None:
        width, depth, _ = self.bounds.extents
        middle, levels = BACK_WALL + depth / 2, [storey * HEIGHT for storey in range(STOREYS)]
        boxes = [
            ((0, middle, STOREYS * HEIGHT / 2, width, depth, STOREYS * HEIGHT), self.wall_colour),
            *(((0, middle, level, width, depth, 0.02), self.floor_colour) for level in levels),
            *((part, COLOURS[piece.colour]) for piece in self.pieces for part in piece.parts),
        ]
        shapes, colours = (np.array(column) for column in zip(*boxes, strict=True))
        vertices = shapes[:, None, :3] + shapes[:, None, 3:] * _CORNERS
        faces = _FACES + len(_CORNERS) * np.arange(len(boxes))[:, None, None]
        shaded = (colours[:, None] * _SHADES[:, None]).astype(np.uint8).reshape(-1, 3)
        mesh = trimesh.Trimesh(
            vertices.reshape(-1, 3), faces.reshape(-1, 3), face_colors=shaded, process=False
        )
        mesh.export(path)


def make_room(rng: random.Random) -> Room:
    """The camera starts downstairs with its back to one wall, facing right. Pieces line the other walls."""
    half_width, far = rng.uniform(2.4, 2.8), rng.uniform(2.5, 2.9)
    kinds = rng.sample(list(FURNITURE), STOREYS * PIECES_PER_STOREY)
    pieces: list[Piece] = []
    for storey in range(STOREYS):
        while True:
            placed = [_place(kind, storey, half_width, far, rng) for kind in kinds[storey::STOREYS]]
            if not any(_crowds(a.box, b.box) for a, b in combinations(placed, 2)):
                break
        pieces += placed
    eye = (rng.uniform(-0.3, 0.3), 0.0, 1.4)
    heading = math.radians(rng.uniform(25, 35))
    start = Camera(eye, (eye[0] + math.cos(heading), math.sin(heading), eye[2] - 0.22))
    wall, floor = rng.randint(205, 240), rng.randint(140, 170)
    bounds = Bounds((-half_width, BACK_WALL, 0.0), (half_width, far, STOREYS * HEIGHT))
    return Room(bounds, start, tuple(pieces), (wall, wall - 4, wall - 12), (floor, floor - 18, floor - 38))


def _place(kind: str, storey: int, half_width: float, far: float, rng: random.Random) -> Piece:
    side, scale = rng.choice((-1, 0, 0, 1)), rng.uniform(0.92, 1.08)  # Zero is the far wall.
    middle = rng.uniform(0.45, far - 0.9) if side else rng.uniform(-1, 1) * (half_width - 0.9)
    parts = []
    for part in FURNITURE[kind]:
        along, out, up, length, thickness, height = (value * scale for value in part)
        along, up = middle + along, storey * HEIGHT + up
        if side:
            parts.append((side * (half_width - out), along, up, thickness, length, height))
        else:
            parts.append((along, far - out, up, length, thickness, height))
    low = [min(part[n] - part[n + 3] / 2 for part in parts) for n in range(3)]
    high = [max(part[n] + part[n + 3] / 2 for part in parts) for n in range(3)]
    x, y, z = ((a + b) / 2 for a, b in zip(low, high, strict=True))
    box = (x, y, z, high[0] - low[0], high[1] - low[1], high[2] - low[2])
    return Piece(kind, rng.choice(list(COLOURS)), storey, tuple(parts), box)


def _crowds(a: Box, b: Box) -> bool:
    """Closer than this, one piece could hide another."""
    return all(abs(a[n] - b[n]) < (a[n + 3] + b[n + 3]) / 2 + 0.4 for n in range(2))
