import json
import shutil
import subprocess
import sys

import pytest

from act3d_jax.episode.play import observation_tokens
from act3d_jax.errors import Act3dError
from act3d_jax.learning.forecast import model_facts
from act3d_jax.rollout.arena import make_chat, make_prompts
from act3d_jax.runtime.hardware import Hardware
from act3d_jax.runtime.schema import Config
from act3d_jax.runtime.topology import describe_tpu
from tests.support.commands import command, settings

PARAMETERS = 9_409_813_744


def plan(*arguments):
    return json.loads(subprocess.check_output([sys.executable, "-m", "act3d_jax.plan", *arguments, "--json"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "topology"),
    [("grpo_mixed", "v5p-16"), ("grpo_mixed", "v4-64"), ("grpo_mixed", "h100-4"), ("grpo_lora", "h100-1")],
)
def test_the_recipes_fit_their_documented_topologies(config, topology):
    found = plan(f"--config={config}", f"--topology={topology}")
    assert found["fits"] and all(phase["temporaries"] for phase in found["phases"].values())


@pytest.mark.slow
def test_the_paper_recipe_fits_a_v6e_16_with_256_episodes_of_full_length():
    found = plan("--config=configs/grpo_mixed.py", "--topology=v6e-16")
    assert found["fits"] and found["estimated"] and found["bytes_per_device"] < 32e9
    update, validation = found["phases"]["sft update"], found["phases"]["validation"]
    assert update["tokens"] == validation["tokens"] == 24_576 and update["temporaries"] > 2**30
    assert min(found["concurrent_episodes"], validation["concurrent_episodes"]) >= 256
    # Eight layers of keys and values, and 24 DeltaNet states with their windows.
    episode = 8 * 2 * 4 * 256 * 24_576 * 2 + 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)
    assert validation["resident"] == pytest.approx(
        {
            "weights": 4 * PARAMETERS / 16,
            "optimizer": 8 * PARAMETERS / 16,
            "reference": 2 * PARAMETERS / 16,
            "decoding weights": 2 * PARAMETERS / 4,
            "cache": validation["concurrent_episodes"] * episode / 16,
        },
        rel=0.01,
    )


def test_a_v5e_4_is_refused_with_what_to_change():
    assert not plan("--config=grpo_mixed", "--topology=v5e-4")["fits"]
    printed = command(
        "plan", "--config=grpo_mixed", "--topology=v6e-16", *settings(rollout__slots=128), fails=True
    )
    assert "does not fit" in printed and "rollout.slots=128 to 0" in printed


@pytest.mark.parametrize(
    ("name", "chips", "shape"),
    [
        ("v6e-16", 16, "v6e:4x4"),
        ("v5p-16", 8, "v5:2x2x2"),
        ("v4-64", 32, "v4:2x4x4"),
        ("v4-8", 4, "v4:2x2x1"),
    ],
)
def test_a_topology_counts_chips_as_google_does(name, chips, shape):
    hardware = Hardware.named(name)
    assert (hardware.count, describe_tpu(hardware)["topology_name"]) == (chips, shape)


@pytest.mark.parametrize("name", ["v9-8", "v5p-3", "h100", "h100-0", "v6e-999999"])
def test_an_impossible_topology_is_named(name):
    with pytest.raises(Act3dError, match=name):
        Hardware.named(name)


def test_a_published_model_is_planned_as_its_files_would_be(real_files):
    _, image, observation = model_facts(Config())
    chat = make_chat(Config(), real_files)
    assert (image.frame_shape, observation) == (
        chat.image.frame_shape,
        observation_tokens(chat, make_prompts(Config())),
    )


def test_the_figure_is_within_a_fifth_of_a_small_models_measured_peak(short_run, tmp_path):
    folder = shutil.copytree(short_run / "export", tmp_path / "model")
    shape = json.loads((folder / "config.json").read_text())
    shape["text_config"] |= {"hidden_size": 512, "intermediate_size": 4096, "vocab_size": 16_384}
    shape["vision_config"]["out_hidden_size"] = 512
    (folder / "config.json").write_text(json.dumps(shape))
    config = ["--config=quickstart", *settings(model__path=folder, grpo__steps=0, model__remat=True)]
    config += settings(env__context=1024, packing__row_tokens=1024, packing__rows=1, rollout__slots=1)
    measured = int(subprocess.check_output([sys.executable, "-m", "tests.support.measured_update", *config]))
    assert plan(*config)["bytes_per_device"] == pytest.approx(measured, rel=0.2)
