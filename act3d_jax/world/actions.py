"""The 80 camera actions: ten names, each taken 1 to 8 times."""

from __future__ import annotations

import re
from dataclasses import dataclass

MAX_STEPS = 8

# One step of each action: metres, or degrees for turns.
STEP_SIZES = {
    "forward": 1.0,
    "backward": 1.0,
    "left": 0.6,
    "right": 0.6,
    "up": 0.6,
    "down": 0.6,
    "turn_left": 30.0,
    "turn_right": 30.0,
    "turn_up": 30.0,
    "turn_down": 30.0,
}
ACTION_NAMES = tuple(STEP_SIZES)

_ALIASES = {
    "forward": ("move_forward", "forward_movement"),
    "backward": ("back", "move_backward", "backward_movement"),
    "left": ("left_movement",),
    "right": ("right_movement",),
    "up": ("upward",),
    "down": ("downward",),
    "turn_left": ("rotate_left", "left_rotation"),
    "turn_right": ("rotate_right", "right_rotation"),
    "turn_up": ("look_up", "up_rotation"),
    "turn_down": ("look_down", "down_rotation"),
}
_NAME_OF = {spelling: name for name, aliases in _ALIASES.items() for spelling in (name, *aliases)}
_SEPARATORS = re.compile(r"[\s-]+")


@dataclass(frozen=True, slots=True)
class Action:
    """One of `ACTION_NAMES`, and how many steps of it to take."""

    name: str
    steps: int = 1

    @property
    def label(self) -> str:
        return self.name if self.steps == 1 else f"{self.name}+{self.steps}"

    @property
    def distance(self) -> float:
        """Metres, or degrees for a turn. A whole number is an int, so it prints as 90 and not 90.0."""
        distance = round(STEP_SIZES[self.name] * self.steps, 6)
        return int(distance) if distance.is_integer() else distance


def parse_action(name: object, distance: object = None) -> Action | None:
    """The action that a model asked for, or None if it is unknown. Both arguments may be any JSON value."""
    if not isinstance(name, str):
        return None
    spelling, plus, count = name.partition("+")
    known = _NAME_OF.get(_SEPARATORS.sub("_", spelling.strip().lower()))
    if known is None or (plus and not count.strip().isdecimal()):
        return None
    return Action(known, _steps(count, 1.0) if plus else _steps(distance, STEP_SIZES[known]))


def _steps(amount: object, step_size: float) -> int:
    if isinstance(amount, str):
        try:
            amount = float(amount)
        except ValueError:
            return 1
    # `not amount > 0` is also true of NaN.
    if isinstance(amount, bool) or not isinstance(amount, int | float) or not amount > 0:
        return 1
    # Clipping first keeps infinities and huge integers away from the division and from round().
    return max(1, round(min(amount, MAX_STEPS * step_size) / step_size))
