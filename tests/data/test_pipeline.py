import grain

from act3d_jax.data.pipeline import batches
from act3d_jax.episode.records import Step


def stream(seed, steps):
    dataset = batches(grain.MapDataset.range(30), 4, seed, range(4))
    return [item for step in range(steps) for item in dataset[step]]


def test_every_epoch_holds_each_record_once_in_a_new_order():
    epochs = [items[start : start + 30] for items in (stream(0, 15), stream(1, 15)) for start in (0, 30)]
    assert all(sorted(epoch) == list(range(30)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 4


def test_a_step_does_not_depend_on_the_steps_before_it():
    assert batches(grain.MapDataset.range(30), 4, 5, range(4))[11] == stream(5, 12)[-4:]


def test_a_host_reads_only_its_own_records():
    read = []
    dataset = grain.MapDataset.range(30).map(lambda item: read.append(item) or item)
    whole = stream(5, 12)[-4:]
    assert batches(dataset, 4, 5, [1, 1, 3])[11] == [whole[1], whole[1], whole[3]]
    assert sorted(read) == sorted([whole[1], whole[3]])


def test_a_small_dataset_fills_batches_of_records_for_ever():
    records = [Step("a", "up"), Step("b", "down")]
    batch = batches(grain.MapDataset.source(records), 6, 0, range(6))[10**9]
    assert isinstance(batch, list)
    assert [batch.count(record) for record in records] == [3, 3]
    assert batches(grain.MapDataset.source(records[:1]), 2, 0, range(2))[3] == records[:1] * 2
