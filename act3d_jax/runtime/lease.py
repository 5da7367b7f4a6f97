"""A lock on a bucket: an object that its holder keeps rewriting, and empties when it leaves."""

import logging
import os
import socket
import time
import uuid
from collections.abc import Generator
from contextlib import contextmanager, suppress
from threading import Event, Thread

from act3d_jax import bucket
from act3d_jax.errors import Act3dError

HEARTBEAT_SECONDS, EXPIRY_SECONDS = 5.0, 30.0

logger = logging.getLogger(__name__)


@contextmanager
def leased(url: str) -> Generator[None]:
    """Raises BlockingIOError if the holder is alive. Ends the process if another takes the lease over."""
    holder = f"{socket.gethostname()} {os.getpid()} {uuid.uuid4()}".encode()
    generation = _claim(url, holder, _wait_until_free(url))
    leaving = Event()

    def keep_alive() -> None:
        nonlocal generation
        while not leaving.wait(HEARTBEAT_SECONDS):
            try:
                generation = _claim(url, holder, generation)
            except BlockingIOError:
                logger.error("Another run has taken over %s, so this one stops.", url)
                # Unwinding would write checkpoints and metrics over the other run's.
                os._exit(1)
            except Act3dError as error:
                logger.warning("%s", error)
        with suppress(Act3dError):  # The lease then expires.
            bucket.write(url, b"", generation)

    heartbeat = Thread(target=keep_alive, name="lease", daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        leaving.set()
        heartbeat.join(EXPIRY_SECONDS)


def _wait_until_free(url: str) -> int:
    """The generation to replace. Watching for a heartbeat needs no agreement between clocks."""
    first = now = bucket.describe(url)
    if first and first.size:
        logger.info("Waiting up to %g s to see whether the run that holds %s is alive.", EXPIRY_SECONDS, url)
    deadline = time.monotonic() + EXPIRY_SECONDS
    while now and now.size and time.monotonic() < deadline:
        time.sleep(HEARTBEAT_SECONDS / 5)
        now = bucket.describe(url)
        if now and now.size and now != first:
            raise BlockingIOError
    return now.generation if now else 0


def _claim(url: str, holder: bytes, generation: int) -> int:
    try:
        return bucket.write(url, holder, generation)
    except bucket.ChangedObject:
        # A write whose answer was lost is sent again, and then collides with itself.
        if (stored := bucket.describe(url)) and bucket.read(url) == holder:
            return stored.generation
        raise BlockingIOError from None
