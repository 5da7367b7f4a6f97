import re
import subprocess
import sys
from pathlib import Path

import pytest

from act3d_jax.errors import Act3dError
from act3d_jax.runtime.cli import make_parser, parse_with_config
from act3d_jax.runtime.config import flatten, load_config
from act3d_jax.runtime.mesh import make_mesh
from act3d_jax.runtime.schema import Config


def test_the_shipped_recipes_have_the_papers_values():
    mixed, scanqa, sft = (
        flatten(load_config(name).model_dump()) for name in ("grpo_mixed", "configs/grpo_scanqa.py", "sft")
    )
    paper = {
        **{
            "sft.batch": 16,
            "sft.learning_rate": 1e-5,
            "sft.epochs": 2,
            "sft.steps": None,
            "sft.weight_decay": 0.01,
        },
        **{
            "grpo.steps": 100,
            "grpo.prompts": 64,
            "grpo.group": 8,
            "grpo.updates": 4,
            "grpo.learning_rate": 2e-6,
        },
        **{"grpo.temperature": 0.7, "grpo.kl_weight": 0.005, "grpo.clip": 0.2, "grpo.tokens": 8192},
        **{
            "env.max_moves": 12,
            "env.context": 24_576,
            "judge.kind": "endpoint",
            "model.path": "Qwen/Qwen3.5-9B",
        },
    }
    assert mixed.items() >= paper.items()
    assert dict(scanqa.items() - mixed.items()) == {"workdir": "runs/grpo_scanqa", "data.source": "scanqa"}
    assert dict(sft.items() - mixed.items()) == {"workdir": "runs/sft", "grpo.steps": 0}


def test_overrides_are_read_as_their_settings_type():
    words = [
        "--config.seed",
        "3",
        "--config=sft",
        "--config.model.remat=False",
        "--config.reward.interaction=false",
    ]
    _, config = parse_with_config(
        make_parser("train", "", ""), [*words, "--config.data.root=a=1", "--config.grpo.steps=None"]
    )
    assert (config.seed, config.model.remat, config.reward.interaction) == (3, False, 0.0)
    assert (config.data.root, config.grpo.steps) == ("a=1", None)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("grpo.stpes", "3", "Did you mean grpo.steps"),
        ("grpo", "3", "Unknown setting grpo"),
        ("sft.steps", "-1", "sft.steps"),
        ("sft.learning_rate", "nan", "sft.learning_rate"),
        ("grpo.group", "1", "grpo.group"),
        ("grpo.updates", "7", "grpo.updates=7 does not divide"),
        ("judge.kind", "oracle", "judge.kind"),
        ("env.context", "100", "env.context=100"),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, value, message):
    with pytest.raises(Act3dError, match=message):
        load_config("grpo_mixed", {name: value})


def test_a_misspelt_setting_in_a_file_is_refused_before_jax_loads(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from act3d_jax.runtime.config import paper_config\n"
        "def get_config():\n    config = paper_config()\n    config.sft.bacth = 4\n    return config\n"
    )
    arguments = [sys.executable, "-X", "importtime", "-m", "act3d_jax.train", f"--config={tmp_path}/mine.py"]
    printed = subprocess.run(arguments, capture_output=True, text=True).stderr
    assert printed.endswith("Error: Unknown setting sft.bacth. Did you mean sft.batch?\n")
    assert "jaxlib" not in printed


def test_a_missing_config_lists_the_shipped_ones():
    with pytest.raises(Act3dError, match="grpo_mixed, grpo_scanqa, quickstart, sft"):
        load_config("elsewhere/sft.py")


def test_the_mesh_uses_every_device_or_says_why_not():
    assert dict(make_mesh().shape) == {"data": 1, "fsdp": 8, "tensor": 1}
    assert dict(make_mesh(fsdp=1, tensor=2).shape) == {"data": 4, "fsdp": 1, "tensor": 2}
    with pytest.raises(Act3dError, match=r"mesh\.tensor=3"):
        make_mesh(tensor=3)


def test_the_manual_lists_every_setting():
    documented = set(
        re.findall(r"`([a-z_.0-9]+)`", (Path(__file__).parents[2] / "docs/configuration.md").read_text())
    )
    settings = {re.sub(r"^(sft|grpo)\.", "", name) for name in flatten(Config().model_dump())}
    assert settings <= documented | {re.sub(r"^(sft|grpo)\.", "", name) for name in documented}
