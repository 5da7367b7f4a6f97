"""Judge servers on loopback: a real one, and a stub that a test scripts."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from act3d_jax.scoring.judge import Case
from act3d_jax.scoring.matching import exact_match

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def smollm_server(start_timeout=300):
    """Runs `transformers serve` with SmolLM2-135M and yields its base URL."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", SMOLLM, "--device=cpu"]
    command += [f"--host={LOOPBACK}", f"--port={port}"]
    # One thread, because PyTorch's threads spin while the test's own work holds the other cores.
    env = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        try:
            deadline = time.monotonic() + start_timeout
            while not _healthy(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"The judge did not start:\n{log.read().decode(errors='replace')}")
                time.sleep(0.2)
            yield f"http://{LOOPBACK}:{port}/v1"
        finally:
            server.terminate()
            try:
                server.wait(30)
            except subprocess.TimeoutExpired:
                server.kill()
                server.wait()


def _healthy(port):
    with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False


@dataclass(frozen=True)
class Request:
    """A chat request that the stub received."""

    body: dict
    headers: Message

    @property
    def case(self):
        strings = re.findall(r'"(?:[^"\\]|\\.)*"', self.body["messages"][-1]["content"])
        question, *truths, answer = map(json.loads, strings)
        return Case(question, tuple(truths), answer)


def by_exact_match(request):
    return "Yes" if exact_match(request.case.answer, request.case.truths) else "No"


@contextlib.contextmanager
def stub_server(reply=by_exact_match, models=("stub",)):
    """Yields a server with `url`, the `requests` so far, and `reply`, which a test may replace.

    `reply(request)` returns the reply's text, a failing HTTP status, `(text, {first token: logprob})`, or
    a raw body as bytes. With `models=None` the server has no model list. A judge's first requests are
    about its easy case.
    """
    with _Stub(reply, models) as stub:
        thread = threading.Thread(target=stub.serve_forever, kwargs={"poll_interval": 0.005})
        thread.start()
        try:
            yield stub
        finally:
            stub.shutdown()
            thread.join()


class _Stub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, reply, models):
        super().__init__((LOOPBACK, 0), _Handler)
        self.reply, self.models, self.requests = reply, models, []
        self.url = f"http://{LOOPBACK}:{self.server_port}/v1"

    def calls(self, case):
        return sum(request.case == case for request in self.requests)


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, connection, address, stub):
        self.stub = stub
        super().__init__(connection, address, stub)

    def do_GET(self):
        if self.path != "/v1/models" or self.stub.models is None:
            return self._fail(404)
        self._send(200, {"object": "list", "data": [{"id": name} for name in self.stub.models]})

    def do_POST(self):
        request = Request(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers)
        if self.path != "/v1/chat/completions":
            return self._fail(404)
        self.stub.requests.append(request)
        match self.stub.reply(request):
            case int(status):
                self._fail(status)
            case bytes(raw):
                self._send(200, raw)
            case str(text):
                self._send(200, {"choices": [{"message": {"content": text}}]})
            case (text, logprobs):
                top = [{"token": token, "logprob": logprob} for token, logprob in logprobs.items()]
                choice = {"message": {"content": text}, "logprobs": {"content": [{"top_logprobs": top}]}}
                self._send(200, {"choices": [choice]})

    def _fail(self, status):
        # Echoes the key, as some real servers do.
        self._send(status, {"error": {"message": f"refused {self.headers['Authorization']}"}})

    def _send(self, status, body):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.suppress(ConnectionError):  # The client may have timed out.
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, format, *args):
        pass
