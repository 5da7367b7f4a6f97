import torch

from scripts.benchmarks.sizes import SIZES
from scripts.benchmarks.torch_policy import load_model, sampled_logprobs
from scripts.benchmarks.torch_sampler import Sampler
from scripts.benchmarks.workload import make_workload


def test_the_baseline_samples_the_script_from_the_distribution_that_it_trains(tmp_path):
    workload = make_workload(tmp_path, SIZES["tiny"], groups=1)
    model = load_model(workload.model_folder, torch.float32)
    with workload.fresh_pool() as pool:
        trajectories = Sampler(model, workload).roll_out(pool)

    for episode, trajectory in zip(workload.episodes, trajectories, strict=True):
        scripted = [token for turn in episode.turns for token in (*turn.cue, *[None] * turn.length)]
        sampled = set(trajectory.sampled_at)
        assert [None if at in sampled else token for at, token in enumerate(trajectory.token_ids)] == scripted
        torch.testing.assert_close(
            sampled_logprobs(model, trajectory), torch.tensor(trajectory.logprobs), atol=1e-4, rtol=0
        )
