"""A judge that asks a language model behind an OpenAI-compatible endpoint."""

import logging
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

import openai

from act3d_jax.errors import Act3dError
from act3d_jax.scoring.judge import Case
from act3d_jax.scoring.judge_server import EASY_CASE, JudgeServer

logger = logging.getLogger(__name__)


class EndpointJudge:
    """Judges `concurrency` cases at once. A call that fails `tries` times is an error, never a verdict.

    An empty `model` is taken from the server. `timeout` is the seconds for one try, and `backoff` the
    seconds before the second, doubled for each later one.
    """

    def __init__(
        self,
        url: str,
        model: str = "",
        concurrency: int = 32,
        timeout: float = 20,
        tries: int = 5,
        backoff: float = 0.5,
        cache_size: int = 100_000,
    ) -> None:
        for name, value in {"concurrency": concurrency, "timeout": timeout, "tries": tries}.items():
            if value <= 0:
                raise Act3dError(f"judge.{name} is {value}, but must be positive.")
        self._url = url
        self._tries = tries
        self._backoff = backoff
        self._cache_size = cache_size
        self._server = JudgeServer(url, model, timeout)
        self._pool = ThreadPoolExecutor(concurrency, thread_name_prefix="judge")
        self._cache: OrderedDict[Case, Future[bool]] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._closed = threading.Event()

    def check(self) -> None:
        """Judges one easy case, so that a run with a missing or unusable judge stops at its start."""
        try:
            self._server.reach()
        except openai.APIConnectionError as error:
            raise Act3dError(
                f"No judge answers at {self._url}: {self._server.explain(error)}. "
                "Start the server, or set judge.url."
            ) from None
        if not self.submit(EASY_CASE).result():
            logger.warning("The judge at %s rejected an answer that equals the annotated one.", self._url)

    def submit(self, case: Case) -> Future[bool]:
        with self._cache_lock:
            verdict = self._cache.pop(case, None)
            if verdict is None or _failed(verdict):
                verdict = self._pool.submit(self._judge, case)
            self._cache[case] = verdict
            if len(self._cache) > self._cache_size:
                self._cache.popitem(last=False)
        return verdict

    def close(self) -> None:
        self._closed.set()
        self._pool.shutdown(cancel_futures=True)
        self._server.close()

    def _judge(self, case: Case) -> bool:
        tried = 0
        while True:
            tried += 1
            try:
                return self._server.verdict(case)
            except Act3dError as error:
                raise Act3dError(f"Cannot use the judge at {self._url}: {error}.") from None
            except Exception as error:  # The client does not validate replies, so any error can come of one.
                cause = self._server.explain(error)
            if tried >= self._tries or self._closed.wait(self._backoff * 2 ** (tried - 1)):
                raise Act3dError(f"The judge at {self._url} failed on try {tried} of {self._tries}: {cause}.")


def _failed(verdict: Future[bool]) -> bool:
    return verdict.done() and (verdict.cancelled() or verdict.exception() is not None)
