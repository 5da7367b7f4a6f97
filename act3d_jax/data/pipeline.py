"""Training batches, as a function of the seed and the step."""

from collections.abc import Sequence

import grain

# Grain's own endless length overflows in batches of one.
_ENDLESS = 2**50


def batches[Record](
    dataset: grain.MapDataset[Record], batch_size: int, seed: int, places: Sequence[int]
) -> grain.MapDataset[list[Record]]:
    """The records at `places` in each of endless full batches. No others are read.

    Every epoch is shuffled anew. A batch may span epochs, and resuming is just indexing.
    """
    # `shuffle(seed)` adds the epoch to the seed, so runs with neighbouring seeds would share their orders.
    stream = dataset.seed(seed).shuffle().repeat(_ENDLESS // len(dataset))

    def read(step: int) -> list[Record]:
        records = {place: stream[step * batch_size + place] for place in set(places)}
        return [records[place] for place in places]  # ty: ignore[invalid-explicit-return]

    return grain.MapDataset.range(len(stream) // batch_size).map(read)
