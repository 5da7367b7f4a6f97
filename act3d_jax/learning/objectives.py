"""The SFT and GRPO losses, as functions of the trained tokens' log-probabilities.

Each token carries its weight in the whole batch, so sums over micro-batches do not depend on the split.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

type PerTarget = Float[Any, "row target"]
type Sums = dict[str, Array]


class SftObjective(NamedTuple):
    weight: PerTarget

    def __call__(self, logprobs: PerTarget) -> Sums:
        return {"loss": -jnp.sum(self.weight * logprobs)}


class GrpoObjective(NamedTuple):
    weight: PerTarget
    advantage: PerTarget
    reference: PerTarget
    old: PerTarget
    on_policy: bool  # The weights are still those that sampled, so `old` is this very pass.
    clip: float
    dual_clip: float
    kl_weight: float

    def __call__(self, logprobs: PerTarget) -> Sums:
        old = jnp.where(self.on_policy, jax.lax.stop_gradient(logprobs), self.old)
        ratio = jnp.exp(jnp.clip(logprobs - old, -20, 20))
        plain = -self.advantage * ratio
        clipped = -self.advantage * jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
        policy = jnp.maximum(plain, clipped)
        policy = jnp.where(self.advantage < 0, jnp.minimum(policy, -self.advantage * self.dual_clip), policy)
        loss = policy + self.kl_weight * self._divergence(logprobs)
        # `kl` is that of the policy that sampled, so it is zero throughout the first step.
        terms = {"loss": loss, "kl": self._divergence(old), "clip_share": clipped > plain}
        return {name: jnp.sum(self.weight * term) for name, term in terms.items()}

    def _divergence(self, logprobs: PerTarget) -> PerTarget:
        drift = jnp.clip(self.reference - logprobs, -20, 20)
        return jnp.clip(jnp.expm1(drift) - drift, -10, 10)


def group_advantages(rewards: Float[np.ndarray, "prompt sample"]) -> Float[np.ndarray, "prompt sample"]:
    # Measured from a member, so that equal rewards give exactly zero instead of a magnified rounding error.
    rewards = rewards - rewards[:, :1]
    return (rewards - rewards.mean(axis=1, keepdims=True)) / (
        rewards.std(axis=1, ddof=1, keepdims=True) + 1e-6
    )
