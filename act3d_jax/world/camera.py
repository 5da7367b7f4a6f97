"""The pinhole camera and its moves. Plain floats: NumPy is several times slower on three numbers."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from act3d_jax.errors import Act3dError
from act3d_jax.world.actions import ACTION_NAMES, STEP_SIZES, parse_action

Point = tuple[float, float, float]
Box = tuple[float, float, float, float, float, float]  # centre, then full size

# The paper's value, which is slightly more than 30 degrees.
TURN_RADIANS = 0.5236
CLAMP_MARGIN = 1.0

_WORLD_UP = (0.0, 0.0, 1.0)
_NEGATIVE_ACTIONS = frozenset({"backward", "left", "down", "turn_right", "turn_down"})


@dataclass(frozen=True, slots=True)
class Bounds:
    """An axis-aligned box, by its lowest and highest corners."""

    low: Point
    high: Point

    @property
    def extents(self) -> Point:
        return _shift(self.high, self.low, -1.0)


@dataclass(frozen=True, slots=True)
class Lens:
    """The frame's size in pixels. The optical axis passes through its middle."""

    width: int = 640
    height: int = 480

    def __post_init__(self) -> None:
        if self.width < 1 or self.height < 1:
            raise Act3dError(f"A frame must be at least 1x1 pixels, not {self.width}x{self.height}.")

    @property
    def focal(self) -> float:
        """In pixels. It scales with the width, so every size has the same horizontal field of view."""
        return 500.0 * self.width / 640


@dataclass(frozen=True, slots=True, init=False)
class Camera:
    """An eye and the point that it looks at, in metres. Up is +Z, and there is no roll."""

    eye: Point
    at: Point

    def __init__(self, eye: Iterable[float], at: Iterable[float]) -> None:
        object.__setattr__(self, "eye", _point("eye", eye))
        object.__setattr__(self, "at", _point("look-at point", at))
        if self.eye == self.at:
            raise Act3dError(f"The camera's eye and look-at point must differ, but both are {self.eye}.")

    @property
    def axes(self) -> tuple[Point, Point, Point]:
        """Unit vectors to the frame's right, to its bottom and along the view."""
        x, y, z = _shift(self.at, self.eye, -1.0)
        length = math.hypot(x, y, z)
        forward = x, y, z = x / length, y / length, z / length
        level = math.hypot(x, y)
        right = (y / level, -x / level, 0.0) if level > 1e-6 else (1.0, 0.0, 0.0)
        return right, _cross(forward, right), forward

    def move(self, action: str, steps: int = 1) -> Camera:
        """The camera after `steps` steps of an action, which may be given by an alias or a label."""
        parsed = parse_action(action)
        if parsed is None:
            raise Act3dError(f"Unknown action {action!r}. The actions are {', '.join(ACTION_NAMES)}.")
        name = parsed.name
        count = steps * parsed.steps * (-1 if name in _NEGATIVE_ACTIONS else 1)
        right, _, forward = self.axes
        match name:
            case "turn_left" | "turn_right":
                return self._turned(_WORLD_UP, count * TURN_RADIANS)
            case "turn_up" | "turn_down":
                return self._turned(right, count * TURN_RADIANS)
            case "forward" | "backward":
                direction = forward
            case "left" | "right":
                direction = right
            case _:
                direction = _WORLD_UP
        metres = count * STEP_SIZES[name]
        return Camera(_shift(self.eye, direction, metres), _shift(self.at, direction, metres))

    def clamped(self, bounds: Bounds) -> Camera:
        """The same view direction, from the nearest point of `bounds` grown by a metre."""
        x, y, z = (
            min(max(value, low - CLAMP_MARGIN), high + CLAMP_MARGIN)
            for value, low, high in zip(self.eye, bounds.low, bounds.high, strict=True)
        )
        eye = (x, y, z)
        return self if eye == self.eye else Camera(eye, _shift(self.at, _shift(eye, self.eye, -1.0), 1.0))

    def _turned(self, axis: Point, angle: float) -> Camera:
        # Rodrigues' rotation formula.
        view = _shift(self.at, self.eye, -1.0)
        along_axis = axis[0] * view[0] + axis[1] * view[1] + axis[2] * view[2]
        at = _shift(self.eye, view, math.cos(angle))
        at = _shift(at, _cross(axis, view), math.sin(angle))
        return Camera(self.eye, _shift(at, axis, along_axis * (1.0 - math.cos(angle))))


def default_start(bounds: Bounds) -> Camera:
    """Looks at the centre of the box, from level with it and 20% of the way along y."""
    x, y, z = _shift(bounds.low, bounds.extents, 0.5)
    # A scene that is flat in y would put the eye on the centre itself.
    return Camera((x, y - (0.3 * bounds.extents[1] or CLAMP_MARGIN), z), (x, y, z))


def _point(role: str, values: Iterable[float]) -> Point:
    try:
        x, y, z = map(float, values)
        if math.isfinite(x + y + z):
            return x, y, z
    except (TypeError, ValueError, OverflowError):
        pass
    raise Act3dError(f"The camera's {role} must be three finite numbers, not {values!r}.")


def _shift(point: Point, direction: Point, amount: float) -> Point:
    return (
        point[0] + amount * direction[0],
        point[1] + amount * direction[1],
        point[2] + amount * direction[2],
    )


def _cross(a: Point, b: Point) -> Point:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]
