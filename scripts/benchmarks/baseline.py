"""One GRPO step on transformers' PyTorch Qwen3.5, with the passes that verl and TRL make."""

import time
from dataclasses import replace

import torch
from torch import Tensor
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5MLP, Qwen3_5RMSNorm, Qwen3_5RMSNormGated

from scripts.benchmarks.torch_policy import Model, Trajectory, load_model, sampled_logprobs
from scripts.benchmarks.torch_presence import TORCH_DEVICES
from scripts.benchmarks.torch_sampler import Sampler
from scripts.benchmarks.workload import GROUP_SIZE, Workload

UPDATES = 4
LEARNING_RATE = 2e-6
KL_WEIGHT = 0.005
# Narrower models are for checks, which should not wait a minute for the compiler.
NARROWEST_COMPILED = 256


class Baseline:
    def __init__(self, workload: Workload, dtype: str) -> None:
        torch.manual_seed(0)
        self.workload = workload
        self.policy, self.reference = (
            load_model(workload.model_folder, getattr(torch, dtype), TORCH_DEVICES[workload.platform])
            for _ in range(2)
        )
        if self.policy.config.get_text_config().hidden_size >= NARROWEST_COMPILED:
            _compile(self.policy)
            _compile(self.reference)
        # As in FSDP's mixed precision, weights are cast once an update. In float32 the two share memory.
        self.masters = [weight.detach().float() for weight in self.policy.parameters()]
        self.optimizer = torch.optim.AdamW(self.masters, lr=LEARNING_RATE, weight_decay=0.01, fused=True)

    def warm_up(self) -> None:
        short = tuple(
            replace(episode, turns=tuple(replace(turn, length=3) for turn in episode.turns[:2]))
            for episode in self.workload.episodes[:GROUP_SIZE]
        )
        self._run(replace(self.workload, episodes=short))
        # Long episodes get kernels of their own.
        longest = max(self.workload.episodes, key=lambda episode: len(episode.turns))
        with self.workload.fresh_pool() as pool:
            (trajectory,) = Sampler(self.policy, replace(self.workload, episodes=(longest,))).roll_out(pool)
        with torch.no_grad():
            sampled_logprobs(self.policy, trajectory)
        sampled_logprobs(self.policy, trajectory).sum().backward()
        self.policy.zero_grad()

    def step(self) -> dict[str, float]:
        # Compiling must never be on the baseline's clock.
        with torch.compiler.set_stance("eager_on_recompile"):
            return self._run(self.workload)

    def _run(self, workload: Workload) -> dict[str, float]:
        sampler = Sampler(self.policy, workload)
        with workload.fresh_pool() as pool:
            start = time.perf_counter()
            trajectories = sampler.roll_out(pool)
            sampled = time.perf_counter()
            rewards = torch.tensor(
                [episode.reward for episode in workload.episodes], device=self.policy.device
            )
            self._update(trajectories, rewards)
            self.masters[-1].sum().item()  # Waits for a GPU to finish.
            return {"rollout": sampled - start, "update": time.perf_counter() - sampled}

    def _update(self, trajectories: list[Trajectory], rewards: Tensor) -> None:
        # One episode is a micro-batch, as in the paper's release. It already fills the cores, and
        # needs neither padding nor a mask, so attention takes its fast causal path.
        with torch.no_grad():
            old = [sampled_logprobs(self.policy, trajectory) for trajectory in trajectories]
            reference = [sampled_logprobs(self.reference, trajectory) for trajectory in trajectories]
        advantages = _advantages(rewards)
        for batch in torch.arange(len(trajectories)).chunk(UPDATES):
            for index in batch.tolist():
                new = sampled_logprobs(self.policy, trajectories[index])
                (_loss(new, old[index], reference[index], advantages[index]) / len(batch)).backward()
                self._accumulate_in_float32()
            self._apply_gradients()

    def _accumulate_in_float32(self) -> None:
        for master, weight in zip(self.masters, self.policy.parameters(), strict=True):
            assert weight.grad is not None, "every weight trains, the vision tower's included"
            master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
            weight.grad = None

    @torch.no_grad()
    def _apply_gradients(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.masters, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        for master, weight in zip(self.masters, self.policy.parameters(), strict=True):
            weight.copy_(master)


def _compile(model: Model) -> None:
    # Norms of every width share one function, which soon passes the default of 8.
    torch._dynamo.config.recompile_limit = 64  # ty: ignore[invalid-assignment]
    # Not whole layers: the delta rule is a Python loop over chunks, so each length would compile anew.
    for module in model.modules():
        if isinstance(module, Qwen3_5MLP | Qwen3_5RMSNorm | Qwen3_5RMSNormGated):
            module.compile(dynamic=True)


def _advantages(rewards: Tensor) -> Tensor:
    groups = rewards.view(-1, GROUP_SIZE)
    return ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)).flatten()


def _loss(new: Tensor, old: Tensor, reference: Tensor, advantage: Tensor) -> Tensor:
    """The dual-clipped policy loss and the KL term, averaged over one episode's sampled tokens."""
    ratio = (new - old).clamp(-20, 20).exp()
    clipped = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
    capped = torch.where(advantage < 0, torch.minimum(clipped, -3 * advantage), clipped)
    gap = (reference - new).clamp(-20, 20)
    return (capped + KL_WEIGHT * (gap.exp() - gap - 1).clamp(-10, 10)).mean()
