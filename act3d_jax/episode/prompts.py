"""What the environment says to the policy. `$name` marks a value; a config may replace any text."""

from __future__ import annotations

from dataclasses import dataclass
from string import Template

from act3d_jax.errors import Act3dError
from act3d_jax.world.actions import ACTION_NAMES
from act3d_jax.world.camera import Bounds, Camera, Point

TOOL_NAME = "render_view_tool"
# Every control token opens with "<". Outside text carries this noncharacter in its place until
# control tokens have been picked out, so that it can never spell one.
PLAIN_ANGLE = "\ufdd0"

SYSTEM = """\
You control a camera inside a 3D scan of a room, and you must answer a question about that room. \
One view seldom shows enough, so move until you have seen what you need. If a view is empty or black, \
leave it.

Actions, with their default steps:
- forward, backward: 1 m along the view
- left, right, up, down: 0.6 m
- turn_left, turn_right, turn_up, turn_down: 30 degrees
"distance" is optional, in metres or degrees. It is rounded to a whole number of steps, from 1 to 8.

Always think first. Then either move:
<think>your reasoning</think>
<tool_call>
{"name": "render_view_tool", "arguments": {"action": "turn_left", "distance": 60}}
</tool_call>
or finish:
<think>your reasoning</think>
<answer>your answer</answer>"""

_VALUES = {
    "question": {"question", "x", "y", "z"},
    "observation": {"action", "eye", "at"},
    "unknown_action": {"actions"},
}


def as_text(text: str) -> str:
    return text.replace("<", PLAIN_ANGLE)


@dataclass(frozen=True)
class Prompts:
    system: str = SYSTEM
    question: str = "The room measures $x x $y x $z m.\nQuestion: $question\nAnswer in 1 to 5 words."
    observation: str = "After $action, the camera is at $eye and looks at $at."
    unknown_action: str = "That action does not exist, so the camera stayed. Choose from: $actions."
    no_action: str = "Your reply held neither a move nor an answer. Give one of them."
    force: str = "You cannot move any further. Give your answer now."

    def __post_init__(self) -> None:
        for name, known in _VALUES.items():
            template = Template(getattr(self, name))
            if not template.is_valid() or set(template.get_identifiers()) - known:
                values = ", ".join(f"${value}" for value in sorted(known))
                raise Act3dError(f"prompts.{name} may use only {values}; write $$ for a dollar sign.")
        if "question" not in Template(self.question).get_identifiers():
            raise Act3dError("prompts.question must contain $question.")

    def ask(self, question: str, bounds: Bounds) -> str:
        x, y, z = (f"{extent:.1f}" for extent in bounds.extents)
        return Template(self.question).substitute(question=as_text(question), x=x, y=y, z=z)

    def observe(self, label: str, camera: Camera) -> str:
        return Template(self.observation).substitute(
            action=label, eye=_point(camera.eye), at=_point(camera.at)
        )

    def list_actions(self) -> str:
        return Template(self.unknown_action).substitute(actions=", ".join(ACTION_NAMES))


def _point(point: Point) -> str:
    return "({:z.2f}, {:z.2f}, {:z.2f})".format(*point)
