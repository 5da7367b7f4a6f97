"""Small agreements between hosts. Every host makes the same calls, in the same order, from one thread.

They go through JAX's coordination service and not the devices, so they compile nothing and may wait long.
"""

import itertools
import json
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import jax
from jax._src import distributed

from act3d_jax.errors import Act3dError, SharedError

# Host 0 may be exporting or downloading. A host that has died is found out by its heartbeat instead.
_PATIENCE_MS = 24 * 3600 * 1000
_rounds = itertools.count()


def is_first() -> bool:
    return jax.process_index() == 0


def gather[Value](value: Value) -> list[Value]:
    """Every host's value, in order. Values travel as JSON, so tuples arrive as lists."""
    if jax.process_count() == 1:
        return [value]
    client: Any = distributed.global_state.client
    number, me = next(_rounds), jax.process_index()
    client.key_value_set(f"act3d/{number}/{me}", json.dumps(value))
    values = [
        json.loads(client.blocking_key_value_get(f"act3d/{number}/{host}", _PATIENCE_MS))
        for host in range(jax.process_count())
    ]
    if number:  # Whoever has posted to this round has finished reading the last.
        client.key_value_delete(f"act3d/{number - 1}/{me}")
    return values


def add_up(*numbers: float) -> list[Any]:
    """Each number's sum over the hosts."""
    return [sum(column) for column in zip(*gather(numbers), strict=True)]


def merge[Value](values: Mapping[int, Value]) -> list[Value]:
    """The numbered values of all hosts, in the order of their numbers."""
    return [value for _, value in sorted(itertools.chain(*gather(list(values.items()))), key=itemgetter(0))]


def together[Result](work: Callable[[], Result]) -> Result:
    """This host's result of `work`, which involves no other host. If it fails on one host, it does on all."""
    if jax.process_count() == 1:
        return work()
    try:
        result = work()
    except (Act3dError, OSError) as error:
        _raise_any(gather(str(error) or repr(error)))
    _raise_any(gather(None))
    return result


def on_first[Result](work: Callable[[], Result]) -> Result:
    """Runs `work` on host 0 alone, and gives all hosts its result, as `gather` does, or its failure."""
    result: Any = together(lambda: work() if is_first() else None)
    return gather(result)[0]


def first_then_others[Result](work: Callable[[], Result]) -> Result:
    """For work that writes shared files unless they exist."""
    early: Any = together(lambda: work() if is_first() else None)
    return together(lambda: early if is_first() else work())


def _raise_any(failures: list[Any]) -> None:
    if failed := [(host, message) for host, message in enumerate(failures) if message]:
        host, message = failed[0]
        raise SharedError(message if failures.count(message) == len(failures) else f"Host {host}: {message}")
