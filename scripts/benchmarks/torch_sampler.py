"""The baseline's rollout: continuous batching over transformers' Qwen3.5.

All unfinished episodes decode together. One that ends its turn reads its next cue alone, on its own cache,
and rejoins at once, so none waits for the longest thought and none reads its history again.
"""

from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import AutoImageProcessor, Cache, DynamicCache

from act3d_jax.world.pool import RenderPool
from scripts.benchmarks.torch_cache import join, part
from scripts.benchmarks.torch_policy import Model, Trajectory, log_distribution
from scripts.benchmarks.workload import Turn, Workload


@dataclass
class Row:
    """An episode in flight. Its cache holds every token but the one sampled last."""

    turns_left: deque[Turn]
    cache: Cache
    trajectory: Trajectory = field(default_factory=Trajectory)
    tokens_left: int = 0
    # The rotary position of the first token outside the cache. A frame has fewer positions than tokens.
    position: int = 0

    @property
    def cached(self) -> int:
        return len(self.trajectory.token_ids) - 1


class Sampler:
    def __init__(self, model: Model, workload: Workload) -> None:
        self.model = model
        self.workload = workload
        self.image_processor = AutoImageProcessor.from_pretrained(workload.model_folder)

    # As the batch shrinks to one row, compiled layers would recompile in the middle of a timed step.
    @torch.compiler.set_stance("force_eager")
    @torch.inference_mode()
    def roll_out(self, pool: RenderPool) -> list[Trajectory]:
        rows = [
            Row(deque(episode.turns), DynamicCache(config=self.model.config))
            for episode in self.workload.episodes
        ]
        trajectories = [row.trajectory for row in rows]
        while rows:
            waiting = [row for row in rows if not row.tokens_left]
            views = [pool.view(self.workload.mesh_path, row.turns_left[0].camera) for row in waiting]
            for row, view in zip(waiting, views, strict=True):
                self._read_cue(row, torch.tensor(view.result().frame, device=self.model.device))
            self._decode_until_a_turn_ends(rows)
            rows = [row for row in rows if row.tokens_left or row.turns_left]
        return trajectories

    def _read_cue(self, row: Row, frame: Tensor) -> None:
        turn, trajectory = row.turns_left.popleft(), row.trajectory
        image = self.image_processor(images=frame.permute(2, 0, 1), return_tensors="pt")
        pixels, grid = image["pixel_values"].to(self.model.dtype), image["image_grid_thw"].cpu()
        token_ids = torch.LongTensor([[*trajectory.token_ids[-1:], *turn.cue]])
        is_image = torch.IntTensor((token_ids == self.model.config.image_token_id).int())
        positions = row.position + self.model.model.get_rope_index(token_ids, is_image, grid)[0]
        logits = self.model(
            input_ids=token_ids.to(self.model.device),
            position_ids=positions.to(self.model.device),
            pixel_values=pixels,
            image_grid_thw=grid.to(self.model.device),
            cache=row.cache,
            logits_to_keep=1,
        ).logits
        trajectory.token_ids += turn.cue
        trajectory.pixels.append(pixels)
        trajectory.grids.append(grid)
        row.position, row.tokens_left = int(positions.max()) + 1, turn.length
        _sample([row], logits)

    def _decode_until_a_turn_ends(self, rows: list[Row]) -> None:
        steps, device = min(row.tokens_left for row in rows), self.model.device
        cache = join([row.cache for row in rows], room=steps)
        cached = torch.tensor([row.cached for row in rows])
        longest = int(cached.max())
        is_real = (torch.arange(longest + steps) >= longest - cached[:, None]).to(device)
        positions = torch.tensor([[row.position] for row in rows], device=device)
        for step in range(steps):
            mask = is_real[:, None, None, : longest + step + 1]
            logits = self.model(
                input_ids=torch.tensor([row.trajectory.token_ids[-1:] for row in rows], device=device),
                position_ids=positions + step,
                attention_mask={"full_attention": mask, "linear_attention": None},
                cache=cache,
            ).logits
            _sample(rows, logits)
        for index, row in enumerate(rows):
            row.cache = part(cache, index, row.cached)
            row.position += steps


def _sample(rows: list[Row], logits: Tensor) -> None:
    distribution = log_distribution(logits[:, -1])
    # Inverting the cumulative sum takes one random number a row; `multinomial` takes one for each logit.
    cumulative = distribution.exp().cumsum(dim=1)
    tokens = torch.searchsorted(cumulative, (1 - torch.rand_like(cumulative[:, -1:])) * cumulative[:, -1:])
    logprobs = distribution.gather(1, tokens)
    for row, token, logprob in zip(rows, tokens[:, 0].tolist(), logprobs[:, 0].tolist(), strict=True):
        row.trajectory.sampled_at.append(len(row.trajectory.token_ids))
        row.trajectory.token_ids.append(token)
        row.trajectory.logprobs.append(logprob)
        row.tokens_left -= 1
