"""Two processes with a tensor axis, of which one has ten times the episodes, against one process."""

import json

import pytest

from tests.support.cluster import cluster


@pytest.fixture(scope="module")
def seen(short_run, tmp_path_factory):
    found = []
    for count in (1, 2):
        output = tmp_path_factory.mktemp("hosts")
        with cluster(count, count, "tests.support.uneven_hosts", short_run, output) as hosts:
            hosts.finish()
        found += [json.loads((output / f"{host}.json").read_text()) for host in range(count)]
    return found


@pytest.mark.parametrize("driver", ["callback", "host"])
def test_both_drivers_play_the_episodes_of_one_process(seen, driver):
    alone, first, second = seen
    assert len(second[driver]) == 10 * len(first[driver]) == 20
    assert first[driver] | second[driver] == alone["callback"]


def test_the_update_is_that_of_one_process(seen):
    alone, *hosts = (host["update"] for host in seen)
    for figures in hosts:
        assert figures["gradient_norm"] == pytest.approx(alone["gradient_norm"], rel=1e-4)
        assert figures["loss"] == pytest.approx(alone["loss"], abs=1e-6)
        assert figures["logprob_gap_max"] < 1e-3


def test_pitfall_18_each_host_renders_its_own_episodes_once(seen):
    alone, first, second = seen
    for host in (first, second):
        assert set(host["rendered"]) == set(host["own"])
        assert len(host["rendered"]) == host["frames"] > len(host["own"])
    assert sorted(first["rendered"] + second["rendered"]) == sorted(alone["rendered"])


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raises", "/absent.ply does not exist"),
        ("raises under the host driver", "/absent.ply does not exist"),
        ("stalls", "gave no answer"),
        ("dies", "died"),
    ],
)
def test_pitfall_20_all_hosts_hear_of_a_failed_worker_and_the_next_rollout_works(seen, fault, words):
    _, first, second = seen
    for host in (first, second):
        message, seconds = host["faults"][fault]
        assert message == second["faults"][fault][0] and message.startswith("Host 1: ") and words in message
        assert seconds < 60
        assert host["afterwards"] == host["callback"]
