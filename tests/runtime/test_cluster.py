import os
import signal

import pytest

from act3d_jax.errors import Act3dError, Preempted
from act3d_jax.runtime import cluster


@pytest.mark.parametrize(
    ("tasks", "visible", "device_files", "expected"),
    [
        (2, "0,1,2,3", 8, {"local_device_ids": [0, 1, 2, 3]}),
        (2, None, 3, {"local_device_ids": [0, 1, 2]}),
        (8, "0,1,2,3", 4, {}),  # JAX gives each task one.
        (8, "2", 4, {"local_device_ids": [0]}),
        (2, None, 0, {}),
        (1, "0,1", 2, None),
    ],
)
def test_two_slurm_nodes_use_each_of_their_gpus_once(
    monkeypatch, tmp_path, tasks, visible, device_files, expected
):
    for name in ("nvidiactl", "nvidia-uvm", *(f"nvidia{number}" for number in range(device_files))):
        (tmp_path / name).touch()
    environment = {
        "SLURM_STEP_NODELIST": "node[1-2]",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_NTASKS": str(tasks),
    }
    monkeypatch.setattr(os, "environ", environment | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {}))
    monkeypatch.setattr(cluster, "DEVICE_FILES", tmp_path)
    assert cluster.find_cluster() == expected


def test_half_of_the_settings_for_a_cluster_are_refused(monkeypatch):
    monkeypatch.setenv("JAX_NUM_PROCESSES", "2")
    with pytest.raises(Act3dError, match="JAX_COORDINATOR_ADDRESS"):
        cluster.find_cluster()


def test_a_preemption_during_the_last_save_is_not_lost():
    with pytest.raises(Preempted), cluster.PreemptionWatch() as watch:
        assert not watch.noticed()
        signal.raise_signal(signal.SIGTERM)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
