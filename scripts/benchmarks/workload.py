"""The work of one GRPO step, scripted so that every side pays for the same tokens and frames."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from act3d_jax.episode.images import ImageGrid
from act3d_jax.model.architecture import read_preprocessor
from act3d_jax.world.camera import Camera, Lens
from act3d_jax.world.pool import RenderPool
from scripts.benchmarks.random_model import IMAGE_PAD, VISION_END, VISION_IDS, VISION_START, write_model
from scripts.benchmarks.room import ROOM_EXTENTS, write_room
from scripts.benchmarks.sizes import Size

GROUP_SIZE = 8
TEMPERATURE = 0.7
# A sampled image pad would be taken for part of a frame.
BANNED_IDS = VISION_IDS
ACTIONS = ("forward", "backward", "left", "right", "turn_left", "turn_right")


@dataclass(frozen=True)
class Turn:
    """Read `cue`, whose image pads stand for the frame from `camera`, then sample `length` tokens."""

    cue: tuple[int, ...]
    camera: Camera
    length: int


@dataclass(frozen=True)
class Episode:
    turns: tuple[Turn, ...]
    reward: float

    @property
    def tokens(self) -> int:
        return sum(len(turn.cue) + turn.length for turn in self.turns)


@dataclass(frozen=True)
class Workload:
    """Each run of `GROUP_SIZE` episodes is a group, and shares its first cue and camera."""

    model_folder: Path
    mesh_path: str
    lens: Lens
    image: ImageGrid
    episodes: tuple[Episode, ...]
    platform: str  # JAX's, on which every side must run.

    @contextmanager
    def fresh_pool(self) -> Generator[RenderPool]:
        """A started pool that holds the scene, but none of the script's frames."""
        with RenderPool(self.lens, workers=1) as pool:
            pool.view(self.mesh_path, Camera(eye=(0.1, 0.1, 2.9), at=(1.0, 1.0, 2.0))).result()
            yield pool


def make_workload(
    folder: Path, size: Size, groups: int = 2, seed: int = 0, model: Path | None = None
) -> Workload:
    """Write the room into `folder`, with a random model unless one is given, and script the episodes."""
    rng, lens = np.random.default_rng(seed), Lens(size.frame_width, size.frame_height)
    if model is None:
        write_model(model := folder / "model", size, seed)
    image = ImageGrid.fit(lens, read_preprocessor(model), IMAGE_PAD)
    write_room(folder / "room.ply", size.triangles, rng)
    # Shuffled quantiles keep the total work the same for every seed. The power puts the mean at 8 of 12.
    quantiles = rng.permutation(np.linspace(0, 1, groups * GROUP_SIZE)).reshape(groups, GROUP_SIZE)
    moves = np.rint(1 + (size.most_moves - 1) * quantiles**0.55).astype(int)
    return Workload(
        model_folder=model,
        mesh_path=str(folder / "room.ply"),
        lens=lens,
        image=image,
        episodes=tuple(episode for counts in moves for episode in _group(size, image, counts.tolist(), rng)),
        platform=jax.default_backend(),
    )


def _group(
    size: Size, image: ImageGrid, move_counts: list[int], rng: np.random.Generator
) -> Iterator[Episode]:
    def thought_length() -> int:
        return int(rng.integers(*size.thought_range, endpoint=True))

    prompt = _cue(size, image, size.prompt_text, rng)
    x, y = (rng.uniform(0.3, 0.7, 2) * ROOM_EXTENTS[:2]).tolist()
    start = Camera(eye=(x, y, 1.5), at=(x + 1, y, 1.2))
    for moves in move_counts:
        turns = [Turn(prompt, start, thought_length())]
        for _ in range(moves):
            camera = _move_inside_room(turns[-1].camera, rng)
            turns.append(Turn(_cue(size, image, size.observation_text, rng), camera, thought_length()))
        yield Episode(tuple(turns), reward=float(rng.uniform(-0.2, 1.1)))


def _cue(size: Size, image: ImageGrid, text_tokens: int, rng: np.random.Generator) -> tuple[int, ...]:
    # Printed poses and questions differ in length, so a side cannot count on equal cues.
    length = round(text_tokens * rng.uniform(0.9, 1.1))
    text = rng.integers(len(VISION_IDS), size.vocabulary, length).tolist()
    pads = [IMAGE_PAD] * image.tokens
    return (*text[: length // 2], VISION_START, *pads, VISION_END, *text[length // 2 :])


def _move_inside_room(camera: Camera, rng: np.random.Generator) -> Camera:
    while True:
        moved = camera.move(str(rng.choice(ACTIONS)), int(rng.integers(1, 4)))
        if np.all(np.abs(np.asarray(moved.eye) - ROOM_EXTENTS / 2) < ROOM_EXTENTS / 2 - 0.2):
            return moved
