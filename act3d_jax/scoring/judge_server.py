"""One OpenAI-compatible server: which model it serves, and how to get a verdict out of it."""

import contextlib
import logging
import os
import threading
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import openai
from huggingface_hub import hf_hub_download
from openai.types.chat.chat_completion import Choice
from tokenizers import Tokenizer

from act3d_jax.errors import Act3dError
from act3d_jax.scoring.judge import Case
from act3d_jax.scoring.verdicts import VERDICT_WORDS, judge_messages, read_verdict

KEY_VARIABLE = "ACT3D_JUDGE_API_KEY"
PAPER_JUDGE = "Qwen/Qwen3-30B-A3B-Instruct-2507"
EASY_CASE = Case("What color is the sofa?", ("red",), "red")

_REACH_TIMEOUT = 2.0
_FREE_TEXT = {"max_tokens": 8}
_WITH_LOGPROBS = {**_FREE_TEXT, "logprobs": True, "top_logprobs": 20}

logger = logging.getLogger(__name__)


class JudgeServer:
    """Makes single attempts, from any thread. Retries and the cache are EndpointJudge's."""

    def __init__(self, url: str, model: str, timeout: float) -> None:
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        self._model = model
        self._timeout = timeout
        self._options: dict[str, Any] | None = None
        self._setting_up = threading.Lock()
        self._client = openai.OpenAI(
            base_url=_api_root(url),
            # Any key given here stops the client from sending OPENAI_API_KEY.
            api_key=self._key or "unset",
            timeout=timeout,
            max_retries=0,
        )
        # The client reads these from the environment too, and they belong to the user's OpenAI account.
        self._client.admin_api_key = self._client.organization = self._client.project = None

    def reach(self) -> None:
        """Raises soon if nothing accepts a connection. Any HTTP reply will do."""
        with contextlib.suppress(openai.APIStatusError):
            timeout = openai.Timeout(self._timeout, connect=_REACH_TIMEOUT)
            self._client.models.with_raw_response.list(timeout=timeout)

    def verdict(self, case: Case) -> bool:
        with self._setting_up:
            self._model = self._model or self._served_model()
            self._options = self._options or self._choose_options()
        reply = self._ask(case, self._options)
        verdict = read_verdict(reply)
        if verdict is None:
            raise ValueError(f"its reply {reply.message.content!r} is no verdict")
        return verdict

    def explain(self, error: Exception) -> str:
        """The cause of a failed call, without the key, which some servers echo."""
        cause = str(error)
        if isinstance(error, openai.APIStatusError):
            cause = f"HTTP {error.status_code} {error.body or ''}"
        if isinstance(error, openai.APIConnectionError) and error.__cause__:
            cause += f" {error.__cause__}"
        if isinstance(error, openai.AuthenticationError):
            cause += f". Set {KEY_VARIABLE} to the server's key"
        return (cause.replace(self._key, "[key]") if self._key else cause).rstrip(". ")

    def close(self) -> None:
        self._client.close()

    def _served_model(self) -> str:
        try:
            names = [model.id for model in self._client.models.list()]
        except (openai.NotFoundError, openai.PermissionDeniedError):
            raise Act3dError("it does not list its models. Check judge.url, or set judge.model") from None
        if PAPER_JUDGE in names:
            return PAPER_JUDGE
        if len(names) != 1:
            raise Act3dError(f"it lists {len(names)} models, such as {names[:5]}. Set judge.model")
        return names[0]

    def _choose_options(self) -> dict[str, Any]:
        """Log-probabilities if the server gives them, else a reply forced to a verdict, else free text."""
        # Some servers refuse the request for log-probabilities; others ignore it.
        with contextlib.suppress(openai.BadRequestError, openai.UnprocessableEntityError):
            logprobs = self._ask(EASY_CASE, _WITH_LOGPROBS).logprobs
            if logprobs and logprobs.content:
                return _WITH_LOGPROBS
        if token_ids := _verdict_token_ids(self._model):
            # A float, because transformers refuses a whole number.
            return {"max_tokens": 1, "logit_bias": dict.fromkeys(map(str, token_ids), 100.0)}
        logger.warning(
            "The judge %s gives no log-probabilities and its tokenizer was not found, so it must reply "
            "with a bare Yes or No by itself.",
            self._model,
        )
        return _FREE_TEXT

    def _ask(self, case: Case, options: dict[str, Any]) -> Choice:
        completion = self._client.chat.completions.create(
            model=self._model, messages=judge_messages(case), temperature=0, **options
        )
        # The client hands back whatever came with status 200, such as a proxy's web page.
        if not getattr(completion, "choices", None):
            raise ValueError("its reply is no chat completion")
        return completion.choices[0]


def _api_root(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise Act3dError(f"judge.url is {url!r}, but must look like http://localhost:8000/v1.")
    return url if parts.path.strip("/") else f"{url.rstrip('/')}/v1"


def _verdict_token_ids(model: str) -> list[int]:
    """The token of each verdict word, if `model` is a folder or a hub id whose tokenizer has them."""
    file = Path(model, "tokenizer.json")
    try:
        if not file.is_file():
            if "/" not in model:
                return []
            repo, _, revision = model.partition("@")
            file = hf_hub_download(repo, file.name, revision=revision or None)
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # The tokenizers library raises nothing narrower.
        logger.info("No tokenizer for the judge %s: %s", model, error)
        return []
    encoded = [tokenizer.encode(word, add_special_tokens=False).ids for word in VERDICT_WORDS]
    return [ids[0] for ids in encoded] if all(len(ids) == 1 for ids in encoded) else []
