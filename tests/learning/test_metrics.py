import json

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from act3d_jax.learning import metrics
from act3d_jax.learning.metrics import metrics_log

pytest_plugins = ["tests.support.fake_gcs"]


def logged(gcs):
    return [tuple(json.loads(line).values()) for line in gcs.objects["run/metrics.jsonl"].data.splitlines()]


def test_a_bucket_gets_the_figures_when_flushed_in_time_and_at_the_end(gcs, tmp_path, monkeypatch):
    with metrics_log(f"{gcs.url}/run", "sft", 0, 4) as log:
        log(1, {"loss": 4.0})
        assert not gcs.objects
        log.flush()
        assert logged(gcs) == [("sft", 1, 4.0)]
        with monkeypatch.context() as patch:
            patch.setattr(metrics, "UPLOAD_SECONDS", 0)
            log(2, {"loss": 3.0})
        assert len(logged(gcs)) == 2
        log(3, {"loss": 2.0})
    assert len(logged(gcs)) == 3

    [events] = gcs.names("run/tensorboard/sft/")
    (tmp_path / "events.out.tfevents.1").write_bytes(gcs.objects[events].data)
    losses = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(loss.step, loss.value) for loss in losses] == [(1, 4), (2, 3), (3, 2)]


def test_resuming_drops_the_steps_that_run_again(gcs):
    before = [("sft", 9, 1.0), ("grpo", 1, 1.0), ("grpo", 2, 1.0), ("grpo", 3, 1.0)]
    lines = (json.dumps({"stage": stage, "step": step, "loss": loss}) for stage, step, loss in before)
    gcs.put("run/metrics.jsonl", "\n".join([*lines, '{"stage": "gr']).encode())
    with metrics_log(f"{gcs.url}/run", "grpo", 1, 3) as log:
        log(2, {"loss": 0.5})
    assert logged(gcs) == [*before[:2], ("grpo", 2, 0.5)]
