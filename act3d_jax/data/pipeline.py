"""Training batches, as a function of the seed and the step."""

import grain

# Grain's own endless length overflows in batches of one.
_ENDLESS = 2**50


def batches[Record](
    dataset: grain.MapDataset[Record], batch_size: int, seed: int
) -> grain.MapDataset[list[Record]]:
    """Endless full batches, reshuffled every epoch. A batch may span epochs; resuming is just indexing."""
    # `shuffle(seed)` adds the epoch to the seed, so runs with neighbouring seeds would share their orders.
    return dataset.seed(seed).shuffle().repeat(_ENDLESS // len(dataset)).batch(batch_size, batch_fn=list)
