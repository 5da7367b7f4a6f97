"""What the baseline's sampler and trainer share: the record of an episode, and the policy's distribution."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3_5ForConditionalGeneration

from scripts.benchmarks.workload import BANNED_IDS, TEMPERATURE

type Model = Qwen3_5ForConditionalGeneration


@dataclass
class Trajectory:
    """Every token of an episode, the indices and log-probabilities of those sampled, and its frames."""

    token_ids: list[int] = field(default_factory=list)
    sampled_at: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    pixels: list[Tensor] = field(default_factory=list)
    grids: list[Tensor] = field(default_factory=list)


def load_model(folder: Path, dtype: torch.dtype, device: str = "cpu") -> Model:
    model: Any = Qwen3_5ForConditionalGeneration.from_pretrained(
        folder, dtype=dtype, attn_implementation="sdpa"
    )
    return model.to(device)


def log_distribution(logits: Tensor) -> Tensor:
    allowed = logits.float().index_fill(-1, torch.tensor(BANNED_IDS, device=logits.device), -torch.inf)
    return torch.log_softmax(allowed / TEMPERATURE, dim=-1)


def sampled_logprobs(model: Model, trajectory: Trajectory) -> Tensor:
    """Score the sampled tokens in one pass over the episode, with logits for those tokens only."""
    token_ids = torch.tensor([trajectory.token_ids], device=model.device)
    sampled_at = torch.tensor(trajectory.sampled_at, device=model.device)
    logits = model(
        input_ids=token_ids,
        mm_token_type_ids=(token_ids == model.config.image_token_id).int(),
        pixel_values=torch.cat(trajectory.pixels),
        image_grid_thw=torch.cat(trajectory.grids).to(model.device),
        logits_to_keep=sampled_at - 1,
        use_cache=False,
    ).logits[0]
    return log_distribution(logits).gather(1, token_ids[0, sampled_at, None])[:, 0]
