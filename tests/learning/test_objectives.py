"""Losses and gradients against plain PyTorch statements of the formulas, on transformers' model."""

import shutil

import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from act3d_jax.learning.grpo import grpo_batch
from act3d_jax.learning.learner import Learner
from act3d_jax.learning.objectives import group_advantages
from act3d_jax.learning.packing import Packer
from act3d_jax.learning.programs import Programs
from act3d_jax.learning.sft import sft_batch
from act3d_jax.model import remat, vision
from act3d_jax.model.distribution import Distribution
from act3d_jax.model.exporting import write_weights
from act3d_jax.model.kernels import plain
from act3d_jax.model.tuning import by_name, filled
from act3d_jax.runtime.schema import GrpoSettings, SftSettings
from tests.support.models import (
    END,
    GRID,
    PAD,
    START,
    VOCAB,
    load_reference,
    random_transcript,
    reference_logprobs,
    relative_error,
)
from tests.support.ours import assert_gradients_match, flat, load, mesh_of, shapes_of, with_random_adapters

BANNED = [START, END, PAD]
DISTRIBUTION = Distribution(np.float32(0.7), ~np.isin(np.arange(VOCAB), BANNED))
SETTINGS = GrpoSettings(kl_weight=0.1)
_rng = np.random.default_rng(0)
TRANSCRIPTS = [
    random_transcript(_rng, turns) for turns in ([1], [40, 3, 55], [7, 9], [2], [30], [4, 4, 4, 4])
]
ADVANTAGES = np.array([1.5, -0.7, 0.4, -1.2, 0.0, -0.9])


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    """So that these short rows take the blocked paths that long ones do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain, "QUERY_BLOCK", 56)
        patch.setattr(plain, "MAX_RUNS", 2)
        patch.setattr(vision, "CHUNK_PATCHES", 72)
        patch.setattr(remat, "SEGMENT_TOKENS", 60)
        yield


def packer(rows=1):
    return Packer(rows, row_tokens=160, context=160, image=GRID, tokens_per_frame=12)


def jittered(model, seed, scale):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda array: array * np.float32(1 + scale * rng.normal(size=array.shape)), model)


@pytest.fixture(scope="module")
def learner(random_model):
    return Learner(load(random_model), SETTINGS, DISTRIBUTION, GRID, mesh_of())


def torch_logprobs(model, folder):
    return [reference_logprobs(model, folder, transcript, 0.7, BANNED) for transcript in TRANSCRIPTS]


def per_episode(micro_batches, values):
    pairs = list(zip(micro_batches, values, strict=True))
    return [
        torch.tensor(
            np.concatenate([value[micro.rows.trained & (micro.episode == number)] for micro, value in pairs])
        )
        for number in range(len(TRANSCRIPTS))
    ]


def test_pitfall_3_packed_sft_matches_separate_episodes_in_transformers(learner, random_model, tmp_path):
    batch = sft_batch(TRANSCRIPTS, packer())
    starts = np.concatenate([np.flatnonzero(rows.valid & (rows.index == 0)) for rows, _ in batch])
    assert np.any(starts % 16), "an episode must start in the middle of a chunk"
    gradient, figures, _ = learner.gradient(batch)

    reference = load_reference(random_model)
    loss = -torch.cat(torch_logprobs(reference, random_model)).mean()
    loss.backward()
    assert figures["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_gradients_match(gradient, reference, tmp_path)


def k3(drift):
    drift = drift.clamp(-20, 20)
    return (drift.exp() - drift - 1).clamp(-10, 10).mean()


@pytest.mark.parametrize("on_policy", [False, True])
def test_grpo_matches_the_formulas(learner, random_model, tmp_path, on_policy):
    current = learner.model
    learner.model = current if on_policy else jittered(current, 1, 0.2)
    micro_batches, batch = grpo_batch(
        learner, jittered(current, 2, 0.2), packer(), TRANSCRIPTS, ADVANTAGES, SETTINGS, on_policy
    )
    learner.model = current
    gradient, figures, _ = learner.gradient(batch)

    model = load_reference(random_model)
    new = torch_logprobs(model, random_model)
    old = (
        [one.detach() for one in new] if on_policy else per_episode(micro_batches, [o.old for _, o in batch])
    )
    frozen = per_episode(micro_batches, [objective.reference for _, objective in batch])
    losses, kls, capped = [], [], 0
    for logprob, before, reference, advantage in zip(new, old, frozen, ADVANTAGES, strict=True):
        ratio = (logprob - before).clamp(-20, 20).exp()
        loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        if advantage < 0:
            capped += int((ratio > 3).sum())
            loss = loss.clamp(max=3 * abs(advantage))
        kls.append(k3(reference - before))
        losses.append(loss.mean() + 0.1 * k3(reference - logprob))
    loss = torch.stack(losses).mean()
    loss.backward()

    assert on_policy or (capped and 0.05 < figures["clip_share"] < 0.95), "every branch must be taken"
    assert figures["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert figures["kl"] == pytest.approx(torch.stack(kls).mean().item(), rel=1e-4)
    assert_gradients_match(gradient, model, tmp_path)


def test_pitfall_12_the_gradient_does_not_depend_on_the_split_or_the_mesh(learner, random_model):
    def step(learner, rows, mesh):
        reference = jittered(load(random_model, mesh), 2, 0.2)
        _, batch = grpo_batch(learner, reference, packer(rows), TRANSCRIPTS, ADVANTAGES, SETTINGS, True)
        gradient, figures, _ = learner.gradient(batch)
        return flat(gradient), figures["loss"], len(batch)

    expected, loss, parts = step(learner, 1, mesh_of())
    mesh = mesh_of(fsdp=2, tensor=2)
    sharded = Learner(load(random_model, mesh), SETTINGS, DISTRIBUTION, GRID, mesh)
    gradient, sharded_loss, sharded_parts = step(sharded, 4, mesh)
    assert parts > sharded_parts
    assert relative_error(gradient, expected) < 2e-5
    assert sharded_loss == pytest.approx(loss, rel=1e-5)


def test_pitfall_14_a_tiny_step_moves_float32_weights_as_pytorch_does(random_model):
    learner = Learner(
        load(random_model, dtype="bfloat16"), SftSettings(learning_rate=2e-6), DISTRIBUTION, GRID, mesh_of()
    )
    batch, before = sft_batch(TRANSCRIPTS, packer()), flat(learner.model)
    weights = torch.nn.Parameter(torch.tensor(before))
    optimizer = torch.optim.AdamW([weights], lr=2e-6, weight_decay=0.01)
    for _ in range(2):
        weights.grad = torch.tensor(flat(learner.gradient(batch)[0]))
        assert torch.nn.utils.clip_grad_norm_(weights, 1.0) > 1
        optimizer.step()
        learner.update(batch)

    assert relative_error(flat(learner.model) - before, weights.detach().numpy() - before) < 0.02
    stored = jax.tree.leaves((learner.model, learner.optimizer_state))
    assert {str(leaf.dtype) for leaf in stored if leaf.ndim} == {"float32"}


def test_lora_gradients_match_pytorch_with_the_adapters_added(random_model, tmp_path):
    """The gradient of the merged weight is G, so that of `down` is G up' and that of `up` is down' G."""
    model = with_random_adapters(load(random_model, rank=2))
    learner = Learner(model, SETTINGS, DISTRIBUTION, GRID, mesh_of())
    batch = sft_batch(TRANSCRIPTS, packer())
    gradient, figures, _ = learner.gradient(batch)

    arrays = {name: np.asarray(array) for name, array in by_name(model).items()}
    layers = [name.removesuffix(".adapter.up") for name in arrays if name.endswith(".adapter.up")]
    assert {"visual.merger.linear_fc1", "layers.0.mixer.in_proj_qkv.2", "layers.1.mlp.down_proj"} < set(
        layers
    )
    parts = {layer: (arrays[f"{layer}.adapter.down"], arrays[f"{layer}.adapter.up"]) for layer in layers}
    sums = {
        f"{layer}.kernel": arrays[f"{layer}.kernel"] + 16 * down @ up for layer, (down, up) in parts.items()
    }
    folder = shutil.copytree(random_model, tmp_path / "merged")
    write_weights(filled(load(random_model), sums), folder)
    reference = load_reference(folder)
    loss = -torch.cat(torch_logprobs(reference, folder)).mean()
    loss.backward()
    save_file(
        {name: weight.grad.numpy() for name, weight in reference.named_parameters()},
        folder / "model.safetensors",
    )

    assert figures["loss"] == pytest.approx(loss.item(), rel=1e-5)
    whole, expected = by_name(load(folder)), {}
    for layer, (down, up) in parts.items():
        expected[f"{layer}.adapter.down"] = 16 * whole[f"{layer}.kernel"] @ up.mT
        expected[f"{layer}.adapter.up"] = 16 * down.mT @ whole[f"{layer}.kernel"]
    assert by_name(gradient).keys() == expected.keys()
    assert max(relative_error(array, expected[name]) for name, array in by_name(gradient).items()) < 1e-4


def test_a_frozen_tower_has_no_adapters_gradient_or_optimizer_state(random_model):
    for rank in (0, 2):
        like = shapes_of(random_model, "bfloat16", rank, freeze_vision=True)
        programs = Programs(like, SETTINGS, GRID, mesh_of())
        names = list(by_name((programs.gradient, programs.optimizer_state)))
        assert any("layers." in name for name in names) and not any("visual" in name for name in names)
        assert like.visual.merger.linear_fc1.kernel.dtype == "bfloat16"


def test_advantages_follow_the_formula():
    rewards = np.random.default_rng(0).uniform(-0.2, 1.1, (5, 8))
    centred = rewards - rewards.mean(axis=1, keepdims=True)
    deviation = np.sqrt((centred**2).sum(axis=1, keepdims=True) / 7)
    np.testing.assert_allclose(group_advantages(rewards), centred / (deviation + 1e-6))


def test_pitfall_13_equal_rewards_give_no_advantage():
    assert not group_advantages(np.array([[0.1] * 6, [1.1] * 6, [-0.2] * 6])).any()
