import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from act3d_jax.runtime.workdir import Workdir

pytest_plugins = ["tests.support.fake_gcs"]


def test_orbax_saves_prunes_and_restores_on_a_bucket(gcs):
    run = Workdir(f"{gcs.url}/run")
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(run.checkpoints / "sft", options=options) as manager:
        for step in (1, 2, 10):
            manager.save(step, args=ocp.args.StandardSave({"w": jnp.arange(5000.0) * step}))
    assert {name.split("/")[3] for name in gcs.names("run/checkpoints/sft/")} - {""} == {"2", "10"}
    assert "run/checkpoints/sft/10/default/manifest.ocdbt" in gcs.objects
    assert run.last_step("sft") == 10

    # As a kill in the middle of the save leaves it.
    del gcs.objects["run/checkpoints/sft/10/commit_success.txt"]
    assert str(run.last_checkpoint("sft", "grpo")) == f"{gcs.url}/run/checkpoints/sft/2"
    with ocp.CheckpointManager(run.checkpoints / "sft", options=options) as manager:
        assert manager.all_steps() == [2]
        restored = manager.restore(2, args=ocp.args.StandardRestore({"w": jnp.zeros(5000)}))
        np.testing.assert_array_equal(restored["w"], np.arange(5000.0) * 2)
        manager.save(10, args=ocp.args.StandardSave(restored))
    assert run.last_step("sft") == 10
