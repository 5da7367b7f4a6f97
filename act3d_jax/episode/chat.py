"""Turning an episode's text into tokens, one turn at a time, as the model's chat template lays it out."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from act3d_jax.episode.images import ImageGrid
from act3d_jax.episode.prompts import PLAIN_ANGLE, as_text
from act3d_jax.episode.rules import Reply
from act3d_jax.episode.turns import OPEN_ANSWER
from act3d_jax.errors import Act3dError
from act3d_jax.world.camera import Lens

type Tokens = tuple[int, ...]

IMAGE_PAD = "<|image_pad|>"
STOP_TOKENS = ("<|im_end|>", "<|endoftext|>")
VISION_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", IMAGE_PAD, "<|video_pad|>")
_TEXT, _THOUGHT, _BODY = "\ufdd1", "\ufdd2", "\ufdd3"  # Stand-ins that show where the template puts things.


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    except Exception as error:
        raise Act3dError(f"Cannot load the tokenizer in {folder}: {error}") from error
    if missing := [token for token in (*STOP_TOKENS, IMAGE_PAD) if token not in tokenizer.get_added_vocab()]:
        raise Act3dError(f"{folder} has no Qwen3.5 tokenizer: it lacks {', '.join(missing)}.")
    return tokenizer


def stop_ids(tokenizer: Any) -> Tokens:
    return tuple(tokenizer.convert_tokens_to_ids(STOP_TOKENS))


class ChatFormat:
    """Replies are tool messages, since a user message would make the template drop earlier thoughts."""

    def __init__(
        self, tokenizer: Any, preprocessor: dict[str, Any], lens: Lens, system: str, vocab: int
    ) -> None:
        if not tokenizer.chat_template:
            raise Act3dError(f"{tokenizer.name_or_path} has no chat template (chat_template.jinja).")
        if len(tokenizer) > vocab:
            raise Act3dError(f"The tokenizer has {len(tokenizer)} tokens, but the model only {vocab}.")
        self._tokenizer, self._system, self.vocab = tokenizer, system, vocab
        self._control: dict[str, int] = tokenizer.get_added_vocab()
        self._split = re.compile(
            f"({'|'.join(map(re.escape, sorted(self._control, key=len, reverse=True)))})"
        )
        self._full: Tokenizer = tokenizer.backend_tokenizer
        self._plain = Tokenizer(self._full.model)
        self._plain.normalizer, self._plain.pre_tokenizer = self._full.normalizer, self._full.pre_tokenizer

        self.image = ImageGrid.fit(lens, preprocessor, self._control[IMAGE_PAD])
        self.stop_ids = stop_ids(tokenizer)
        # A sampled placeholder would have no image, and ids past the tokenizer have no text.
        vision_ids = sorted(self._control[token] for token in VISION_TOKENS if token in self._control)
        self.banned_ids: Tokens = (*vision_ids, *range(len(tokenizer), vocab))

        self._opening = self._render([])
        self._observation = self._after_turn(self._with_image(), thinking=True)
        self._remark = self._after_turn(_TEXT, thinking=True)
        self._demand = self._after_turn(_TEXT, thinking=False) + OPEN_ANSWER
        self._turn = self._render([self._assistant()], prompt=False).removeprefix(self._opening).rstrip()
        if not (self._turn.startswith(_THOUGHT) and self._turn.endswith(STOP_TOKENS[0])):
            raise Act3dError(
                f"The chat template of {tokenizer.name_or_path} does not open a thought for each turn."
            )
        self.encode = lru_cache(maxsize=4096)(self._encode)
        self._encode_run = lru_cache(maxsize=4096)(lambda run: self._plain.encode(run).ids)

    def opening(self, text: str) -> Tokens:
        return self.encode(self._opening.replace(_TEXT, text.rstrip()))

    def reply(self, reply: Reply) -> Tokens:
        """Everything from just after the policy's end-of-turn token to where it next writes."""
        layout = self._demand if reply.forces_answer else self._observation if reply.camera else self._remark
        return self.encode(layout.replace(_TEXT, reply.text.strip()))

    def teacher_turn(self, thought: str, body: str) -> Tokens:
        """What the policy would have to sample to say this."""
        return self.encode(self._turn.replace(_BODY, body).replace(_THOUGHT, as_text(thought.strip()), 1))

    def forced_turn(self, body: str) -> Tokens:
        return self.encode(body.removeprefix(OPEN_ANSWER) + STOP_TOKENS[0])

    def decode(self, tokens: Sequence[int]) -> str:
        return self._full.decode(tokens, skip_special_tokens=False)

    def _encode(self, text: str) -> Tokens:
        tokens: list[int] = []
        for piece in self._split.split(text):
            if piece in self._control:
                tokens += [self._control[piece]] * (self.image.tokens if piece == IMAGE_PAD else 1)
            elif piece:
                tokens += self._encode_run(piece.replace(PLAIN_ANGLE, "<"))
        return tuple(tokens)

    def _render(self, later: list[dict[str, Any]], prompt: bool = True, thinking: bool = True) -> str:
        system = [{"role": "system", "content": self._system}] if self._system else []
        messages = [*system, {"role": "user", "content": self._with_image()}, *later]
        return self._tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=prompt, enable_thinking=thinking
        )

    def _after_turn(self, content: Any, thinking: bool) -> str:
        text = self._render([self._assistant(), {"role": "tool", "content": content}], thinking=thinking)
        return text.partition(_BODY + STOP_TOKENS[0])[2]

    @staticmethod
    def _with_image() -> list[dict[str, str]]:
        return [{"type": "image"}, {"type": "text", "text": "\n" + _TEXT}]

    @staticmethod
    def _assistant() -> dict[str, str]:
        return {"role": "assistant", "reasoning_content": _THOUGHT, "content": _BODY}
