"""Named arrays in Orbax checkpoints."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint.checkpoint_managers import AnyPreservationPolicy, BestN, LatestN

from act3d_jax.errors import Act3dError, SharedError
from act3d_jax.model.tuning import by_name

WEIGHTS, OPTIMIZER = "weights", "optimizer"
_ACCURACY, _NOT_VALIDATED = "validation_accuracy", -1.0
_SAVE_SECONDS = 2 * 3600  # The 9B's 113 GB can outlast Orbax's default on a busy shared disk.


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        """The training loop asks JAX itself, with a count that goes on from stage to stage."""
        return False


class Saver:
    """Saves in the background, from all hosts. Keeps the `keep` newest steps and the best on validation."""

    def __init__(self, folder: epath.Path, keep: int) -> None:
        accuracy = itemgetter(_ACCURACY)
        kept = AnyPreservationPolicy([LatestN(keep), BestN(get_metric_fn=accuracy, n=1)])
        options = ocp.CheckpointManagerOptions(
            best_fn=accuracy,
            preservation_policy=kept,
            cleanup_tmp_directories=True,
            async_options=ocp.AsyncOptions(timeout_secs=_SAVE_SECONDS),
        )
        self._manager = _Manager(folder, options=options)

    def save(self, step: int, items: Mapping[str, Any], accuracy: float | None = None) -> None:
        saves = {name: ocp.args.StandardSave(by_name(tree)) for name, tree in items.items()}
        metrics = {_ACCURACY: _NOT_VALIDATED if accuracy is None else accuracy}
        self._manager.save(step, args=ocp.args.Composite(**saves), metrics=metrics, force=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        # After a failure of this host alone, the others may never come to finish the save.
        if error is None or isinstance(error, SharedError) or jax.process_count() == 1:
            self._manager.close()


def stored_shapes(item: epath.Path) -> dict[str, jax.ShapeDtypeStruct]:
    with _reading(item) as reader:
        entries = reader.metadata(item).tree
    return {name: jax.ShapeDtypeStruct(entry.shape, entry.dtype) for name, entry in entries.items()}


def restore(item: epath.Path, targets: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    """Each host reads its shards, in the targets' types, whatever mesh saved them."""
    return _restore(item, dict(targets), ocp.checkpoint_utils.construct_restore_args(dict(targets)))


def read_whole(item: epath.Path, name: str) -> np.ndarray:
    """One array, with no help from other hosts."""
    return _restore(item, {name: 0}, {name: ocp.RestoreArgs(restore_type=np.ndarray)})[name]


def _restore(item: epath.Path, targets: dict[str, Any], how: dict[str, Any]) -> dict[str, Any]:
    with _reading(item) as reader:
        return reader.restore(
            item, args=ocp.args.PyTreeRestore(targets, restore_args=how, partial_restore=True)
        )


@contextmanager
def _reading(item: epath.Path) -> Generator[Any]:
    # A handler, unlike a checkpointer, does not wait for the other hosts.
    reader = ocp.PyTreeCheckpointHandler()
    try:
        yield reader
    except Exception as error:
        raise Act3dError(f"Cannot restore {item}: {str(error)[:300]}") from error
    finally:
        reader.close()
