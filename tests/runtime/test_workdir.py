import pytest

from act3d_jax.errors import Act3dError
from act3d_jax.runtime.config import load_config
from act3d_jax.runtime.files import atomic_folder
from act3d_jax.runtime.workdir import Workdir

STEPS, DATA = {"sft": 10, "grpo": 5}, {"sft.data": "a", "grpo.data": "b"}


def begun(path, *checkpoints):
    run = Workdir(path)
    run.begin(load_config("grpo_mixed"), STEPS, DATA)
    for name in checkpoints:
        (run.checkpoints / name).mkdir(parents=True)
    return run


@pytest.mark.parametrize(
    ("checkpoints", "change", "allowed"),
    [
        ((), {"seed": 1}, True),
        (("sft/10.orbax-checkpoint-tmp",), {"seed": 1}, True),
        (("sft/10",), {"seed": 1}, False),
        (("sft/10",), {"prompts.force": "Now!"}, False),
        (("sft/10",), {"grpo.learning_rate": 1}, True),
        (("sft/10", "grpo/2"), {"grpo.learning_rate": 1}, False),
        (
            ("sft/10", "grpo/2"),
            {"grpo.steps": 900, "mesh.tensor": 2, "data.root": "/moved", "judge.url": "x"},
            True,
        ),
    ],
)
def test_which_settings_may_change(tmp_path, checkpoints, change, allowed):
    run, config = begun(tmp_path, *checkpoints), load_config("grpo_mixed", change)
    if allowed:
        run.check_config(config)
        run.begin(config, STEPS, DATA)
        assert config.model_validate_json((tmp_path / "config.json").read_text()) == config
    else:
        with pytest.raises(Act3dError, match=next(iter(change))):
            run.check_config(config)


@pytest.mark.parametrize(
    ("steps", "data", "message"),
    [
        ({"grpo": 1}, {}, "past grpo.steps=1"),
        ({"sft": 20}, {}, "sft.steps cannot change"),
        ({}, {"grpo.data": "other"}, "grpo.data"),
    ],
)
def test_checkpoints_cannot_be_contradicted(tmp_path, steps, data, message):
    with pytest.raises(Act3dError, match=message):
        begun(tmp_path, "sft/10", "grpo/2").begin(load_config("grpo_mixed"), STEPS | steps, DATA | data)


def test_validation_that_changes_the_data_is_named_as_the_cause(tmp_path):
    run, config = begun(tmp_path, "sft/10"), load_config("grpo_mixed", {"grpo.validate_every": 0})
    with pytest.raises(Act3dError, match=r"sft\.data.*was on for grpo but is now on for none"):
        run.begin(config, STEPS, DATA | {"sft.data": "more"})
    run.begin(config, STEPS, DATA)
    with pytest.raises(Act3dError, match=r"now 'edited'\. Choose a new"):
        run.begin(config, STEPS, DATA | {"sft.data": "edited"})


def test_one_run_at_a_time(tmp_path):
    with (
        Workdir(tmp_path).locked(),
        pytest.raises(Act3dError, match="Another run"),
        Workdir(tmp_path).locked(),
    ):
        pass


def test_someone_elses_files_are_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text("a model's")
    with pytest.raises(Act3dError, match=r"overwrite its config\.json"), Workdir(tmp_path).locked():
        pass


def test_a_failed_write_leaves_the_old_folder(tmp_path):
    (tmp_path / "export").mkdir()
    (tmp_path / "export/weights").write_text("old")
    with pytest.raises(OSError, match="full"), atomic_folder(tmp_path / "export") as folder:
        (folder / "weights").write_text("half")
        raise OSError("disk full")
    assert [file.read_text() for file in tmp_path.rglob("weights")] == ["old"]
