"""Reading and writing the policy's turns. A turn's text starts inside its thought."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from act3d_jax.episode.prompts import TOOL_NAME, as_text
from act3d_jax.world.actions import Action, parse_action

OPEN_ANSWER, CLOSE_ANSWER = "<answer>", "</answer>"
MAX_ANSWER_CHARACTERS = 1000
MAX_FALLBACK_CHARACTERS, MAX_FALLBACK_WORDS = 120, 12
_NON_ANSWERS = frozenset({"", "null", "na", "nan", "nil", "nadata", "unknown", "tbd"})


@dataclass(frozen=True)
class Turn:
    thought: str
    closed_thought: bool  # Exactly one closing tag, and no second opening one.
    called: bool
    action: Action | None  # None without a call, or for an unknown action.
    answer: str | None
    closed_answer: bool


@lru_cache(maxsize=4096)
def parse_turn(text: str) -> Turn:
    thought, _, body = text.rpartition("</think>")
    arguments = _first_call(body)
    return Turn(
        thought=thought.strip(),
        closed_thought=text.count("</think>") == 1 and "<think>" not in text,
        called=arguments is not None,
        action=None
        if arguments is None
        else parse_action(arguments.get("action"), arguments.get("distance")),
        answer=next(_tagged(body, "answer"), None),
        closed_answer=body.count(OPEN_ANSWER) == body.count(CLOSE_ANSWER),
    )


def is_real_thought(thought: str) -> bool:
    return len(thought) >= 3 and parse_action(thought) is None


def is_real_answer(answer: str) -> bool:
    return "".join(filter(str.isalnum, answer.lower())) not in _NON_ANSWERS


def fallback_answer(turns: list[str]) -> str:
    """What to score when the last turn gave no proper answer: any tagged one, else a short first line."""
    tagged = next((answer for text in turns for answer in _tagged(text, "answer")), None)
    line = turns[-1].removeprefix(OPEN_ANSWER).strip().partition("\n")[0].strip()
    answer = line if tagged is None else tagged
    short = len(answer) <= MAX_FALLBACK_CHARACTERS and len(answer.split()) <= MAX_FALLBACK_WORDS
    return answer if short and is_real_answer(answer) else ""


@lru_cache(maxsize=256)
def write_call(label: str) -> str:
    action = parse_action(label)
    arguments: dict[str, Any] = {"action": action.name if action else as_text(label)}
    if action and action.steps > 1:
        arguments["distance"] = action.distance
    call = json.dumps({"name": TOOL_NAME, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def write_answer(answer: str) -> str:
    return OPEN_ANSWER + as_text(answer) + CLOSE_ANSWER


def _tagged(text: str, tag: str) -> Iterator[str]:
    for piece in text.split(f"<{tag}>")[1:]:
        inside, closed, _ = piece.partition(f"</{tag}>")
        if closed:
            yield inside.strip()


def _first_call(body: str) -> dict[str, Any] | None:
    for block in _tagged(body, "tool_call"):
        try:
            call, _ = json.JSONDecoder().raw_decode(block, block.index("{"))
        except (ValueError, RecursionError):
            continue
        if call.get("name") == TOOL_NAME and isinstance(call.get("arguments"), dict):
            return call["arguments"]
    return None
