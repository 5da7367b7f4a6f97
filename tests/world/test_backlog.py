from act3d_jax.world.backlog import Backlog


def add(backlog, paths):
    for index, path in enumerate(paths):
        backlog.add((path, (float(index),), False))


def take(backlog, worker):
    return "".join(path for path, _, _ in backlog.take(worker))


def backlog_where_worker_0_holds_a():
    backlog = Backlog(workers=2, max_batch=1)
    add(backlog, "a")
    assert take(backlog, 0) == "a"
    return backlog


def test_a_scene_is_left_to_the_idle_worker_that_holds_it():
    backlog = backlog_where_worker_0_holds_a()
    backlog.finish(0)
    add(backlog, "a")
    assert (take(backlog, 1), take(backlog, 0)) == ("", "a")


def test_a_worker_copies_a_busy_scene_only_when_it_has_nothing_else():
    backlog = backlog_where_worker_0_holds_a()
    add(backlog, "ab")
    assert take(backlog, 1) == "b"
    backlog.finish(1)
    assert take(backlog, 1) == "a"


def test_an_evicted_scene_is_free_for_any_worker():
    backlog = backlog_where_worker_0_holds_a()
    backlog.finish(0)
    backlog.forget(0, ["a"])
    add(backlog, "a")
    assert take(backlog, 1) == "a"


def test_batches_are_shared_out_and_a_popular_scene_starves_no_other():
    backlog = Backlog(workers=2, max_batch=32)
    add(backlog, "aaaaab")
    assert take(backlog, 0) == "aaa"
    backlog.finish(0)
    assert take(backlog, 0) == "ba"
    assert len(backlog) == 1
