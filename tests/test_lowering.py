"""The 9B's real programs, lowered for accelerators that are not here."""

import math
import re

import jax
import pytest

from act3d_jax.learning.forecast import model_facts
from act3d_jax.learning.planning import Planner
from act3d_jax.model.blueprint import abstract_model, choose_mesh
from act3d_jax.runtime.config import load_config
from act3d_jax.runtime.hardware import Hardware
from tests.support.lowering import lowering_for


@pytest.mark.parametrize(
    ("platform", "topology", "config", "name"),
    [
        ("tpu", "v6e-8", "grpo_mixed", "sft update"),
        ("tpu", "v6e-8", "grpo_mixed", "grpo rollout"),  # With a tensor axis.
        ("tpu", "v5p-16", "grpo_mixed", "grpo rollout"),  # Without.
        ("cuda", "h100-4", "grpo_mixed", "sft update"),
        ("cuda", "h100-4", "grpo_mixed", "grpo rollout"),
        ("cuda", "h100-1", "grpo_lora", "grpo update"),
    ],
)
def test_the_9b_lowers_with_kernels_and_no_huge_array(platform, topology, config, name):
    config, hardware = load_config(config, {"rollout.slots": 16}), Hardware.named(topology)
    architecture, image, observation = model_facts(config)
    like = abstract_model(architecture, config.model, config.lora, hardware)
    mesh = choose_mesh(config.mesh, like, hardware, jax.devices()[: hardware.count])
    phases = Planner(config, like, image, observation, mesh, hardware.memory).phases()
    phase = next(phase for phase in phases if phase.name == name)
    with lowering_for(platform):
        (traced,) = phase.trace(like)
        text = traced.lower(lowering_platforms=(platform,)).as_text()

    assert {"tpu": "tpu_custom_call", "cuda": "__cudnn$fmha"}[platform] in text
    if "rollout" in name:
        assert {"tpu": "stablehlo.send", "cuda": "python_gpu_callback"}[platform] in text
    shapes = {
        tuple(map(int, shape.split("x"))) for shape in set(re.findall(r"tensor<((?:\d+x)*\d+)x\D", text))
    }
    assert any(phase.tokens in shape for shape in shapes)
    assert not [shape for shape in shapes if shape.count(phase.tokens) > 1]
    logits = [math.prod(shape) // 248_320 for shape in shapes if 248_320 in shape]
    assert 0 < max(logits) <= 4096
