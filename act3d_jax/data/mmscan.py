"""The text of MMScan rows, which the release leaves out and users take from their own copy."""

import json
from functools import cached_property

from act3d_jax.errors import Act3dError
from act3d_jax.runtime.files import locate, read_if_present

QUESTION_PLACEHOLDER = "{MMSCAN_QUESTION}"
ANSWER_PLACEHOLDER = "{MMSCAN_ANSWER}"


class MMScan:
    """Reads its large file only once a row asks for it."""

    def __init__(self, root: str) -> None:
        self._path = locate("benchmarks/mmscan/LLaVA-3D_MMScan_QA.json", root)

    def question_and_answer(self, mmscan_id: str) -> tuple[str, str]:
        if mmscan_id not in self._entries:
            raise Act3dError(f"mmscan_id {mmscan_id!r} is not among the Matterport3D rows of {self._path}.")
        return self._entries[mmscan_id]

    def fill(self, text: str, mmscan_id: str) -> str:
        question, answer = self.question_and_answer(mmscan_id)
        return text.replace(QUESTION_PLACEHOLDER, question).replace(ANSWER_PLACEHOLDER, answer.rstrip("."))

    @cached_property
    def _entries(self) -> dict[str, tuple[str, str]]:
        try:
            if (data := read_if_present(self._path)) is None:
                raise Act3dError(
                    f"this row takes its text from MMScan, but {self._path} is missing. "
                    "Put MMScan's file there, or check the data root."
                )
            return {
                entry["id"]: (_first_turn(entry, "human"), _first_turn(entry, "gpt"))
                for entry in json.loads(data)
                if entry["video"].startswith("matterport3d/")
            }
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise Act3dError(
                f"{self._path} is not a JSON list of rows with id, video and conversations ({error!r})."
            ) from None


def _first_turn(entry: dict, speaker: str) -> str:
    return {turn["from"]: turn["value"] for turn in reversed(entry["conversations"])}[speaker].strip()
