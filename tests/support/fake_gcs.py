"""Google Cloud Storage on loopback, for google-cloud-storage, gcsfs (so etils.epath) and TensorStore.

    with fake_gcs() as gcs:
        gcs.put_folder(local_root, "data")
        subprocess.run([..., f"--workdir={gcs.url}/run"], env=os.environ | gcs.environment)
        summary = json.loads(gcs.objects["run/summary.json"].data)

Each block has a new, empty bucket at `gcs.url`. Inside it `os.environ` holds `gcs.environment` too. To make
requests fail, set `gcs.refuse = lambda method, name: 403 if ... else None`. A test file gets the same as a
`gcs` fixture from `pytest_plugins = ["tests.support.fake_gcs"]`.
"""

import base64
import hashlib
import itertools
import json
import os
import re
import threading
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from unittest import mock
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c
import pytest

_ROUTE = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?(?:/([^/]*))?")
_PAGE = 1000
_TIME = "2027-01-01T00:00:00.000Z"
_numbers = itertools.count(1_000_000)


class Object(NamedTuple):
    data: bytes
    generation: int


class Bucket:
    def __init__(self, environment):
        self.name = f"bucket-{next(_numbers)}"
        self.url = f"gs://{self.name}"
        self.environment = environment
        self.objects = {}
        self.requests = []  # (method, object's name), with "LIST" and the prefix, or "DOWNLOAD" for contents.
        self.refuse = lambda method, name: None

    def put(self, name, data):
        self.objects[name] = Object(data, next(_numbers))
        return f"{self.url}/{name}"

    def put_folder(self, folder, name):
        for file in folder.rglob("*"):
            if file.is_file():
                self.put(f"{name}/{file.relative_to(folder)}", file.read_bytes())
        return f"{self.url}/{name}"

    def names(self, prefix=""):
        return sorted(name for name in list(self.objects) if name.startswith(prefix))

    def resource(self, name):
        data, generation = self.objects[name]
        return {
            "kind": "storage#object",
            "bucket": self.name,
            "name": name,
            "size": str(len(data)),
            "generation": str(generation),
            "metageneration": "1",
            "timeCreated": _TIME,
            "updated": _TIME,
            "crc32c": base64.b64encode(google_crc32c.Checksum(data).digest()).decode(),
            "md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode(),
        }


@contextmanager
def fake_gcs():
    server = _server()
    bucket = Bucket(_environment(server.host))
    server.buckets[bucket.name] = bucket
    try:
        with mock.patch.dict(os.environ, bucket.environment):
            import fsspec.config
            import gcsfs

            # Both read their variables on import, which may have come before this.
            fsspec.config.conf.setdefault("gcs", {})["token"] = "anon"
            fsspec.register_implementation("gcs", gcsfs.core.GCSFileSystem, clobber=True)
            yield bucket
    finally:
        del server.buckets[bucket.name]


@pytest.fixture
def gcs():
    with fake_gcs() as bucket:
        yield bucket


def _environment(host):
    return {
        "STORAGE_EMULATOR_HOST": f"http://{host}",
        "TENSORSTORE_GCS_HTTP_URL": f"http://{host}",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "FSSPEC_GCS_TOKEN": "anon",
        # gRPC clients ignore the emulator. gcsfs's is switched off, and Orbax's fails for want of this file,
        # which also ends the search for credentials before it finds real ones.
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "GOOGLE_APPLICATION_CREDENTIALS": f"{os.devnull}/absent.json",
        "NO_GCE_CHECK": "true",
        "GCSFS_NO_TELEMETRY": "true",
        # Should a client look for a metadata server all the same, it stays on loopback.
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), host),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1,localhost"),
    }


@cache
def _server():
    """One for the process, because the clients keep the first address that they are given."""
    server = _Server(("127.0.0.1", 0), _Handler)
    server.host, server.buckets, server.uploads = f"127.0.0.1:{server.server_port}", {}, {}
    server.lock = threading.Lock()
    threading.Thread(target=server.serve_forever, name="fake-gcs", daemon=True).start()
    return server


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Refusal(Exception):
    """A status and its message."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format, *args):
        pass

    def handle(self):
        try:
            super().handle()
        except ConnectionError:  # Tests kill their clients.
            self.close_connection = True

    def respond(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionError
        try:
            with self.server.lock:
                status, content, headers = self.route(body)
        except _Refusal as refusal:
            status, message = refusal.args
            error = {"code": status, "message": message, "errors": [{"message": message}]}
            content, headers = {"error": error}, {}
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), headers | {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def route(self, body):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        if not (match := _ROUTE.fullmatch(url.path)) or "matchGlob" in self.query:
            raise _Refusal(400, f"The fake does not serve {self.command} {self.path}")
        if not (bucket := self.server.buckets.get(match[1])):
            raise _Refusal(404, "The specified bucket does not exist.")
        self.bucket, name = bucket, unquote(match[3] or "")
        if not match[2]:
            return 200, {"kind": "storage#bucket", "name": bucket.name, "locationType": "region"}, {}
        if "upload_id" in self.query:
            return self.continue_upload(body)
        if self.command == "POST":
            return self.upload(body)
        return self.access(name) if name else self.listing()

    def admit(self, method, name):
        self.bucket.requests.append((method, name))
        if status := self.bucket.refuse(method, name):
            raise _Refusal(status, "Refused by the test.")

    def require_generation(self, name, query):
        generation = self.bucket.objects[name].generation if name in self.bucket.objects else 0
        if int(query.get("ifGenerationMatch", generation)) != generation:
            raise _Refusal(412, "At least one of the pre-conditions you specified did not hold.")

    def access(self, name):
        download = self.query.get("alt") == "media"
        self.admit("DOWNLOAD" if download else self.command, name)
        data, generation = self.bucket.objects.get(name, (None, 0))
        if data is None or int(self.query.get("generation", generation)) != generation:
            raise _Refusal(404, f"No such object: {self.bucket.name}/{name}")
        self.require_generation(name, self.query)
        if self.query.get("ifGenerationNotMatch") == str(generation):
            return 304, b"", {}
        if self.command == "DELETE":
            del self.bucket.objects[name]
            return 204, b"", {}
        if not download:
            return 200, self.bucket.resource(name), {}
        headers = {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, headers | {"x-goog-hash": f"crc32c={self.bucket.resource(name)['crc32c']}"}
        start = int(span[1]) if span[1] else max(len(data) - int(span[2]), 0)
        stop = min(int(span[2]) + 1, len(data)) if span[1] and span[2] else len(data)
        if start >= len(data):
            raise _Refusal(416, "Request range not satisfiable")
        return 206, data[start:stop], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}

    def listing(self):
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        self.admit("LIST", prefix)
        start, end = self.query.get("startOffset", ""), self.query.get("endOffset", "\U0010ffff")
        entries = {}  # Whether each is a folder.
        for name in self.bucket.names(prefix):
            if start <= name < end:
                cut = name.find(delimiter, len(prefix)) + 1 if delimiter else 0
                entries[name[:cut] or name] = bool(cut)
        rest = [name for name in entries if name > self.query.get("pageToken", "")]
        page = rest[: min(int(self.query.get("maxResults", _PAGE)), _PAGE)]
        fields = {
            "kind": "storage#objects",
            "items": [self.bucket.resource(name) for name in page if not entries[name]],
            "prefixes": [name for name in page if entries[name]],
            "nextPageToken": page[-1] if len(page) < len(rest) else None,
        }
        return 200, {key: value for key, value in fields.items() if value}, {}

    def upload(self, body):
        kind, name = self.query["uploadType"], self.query.get("name")
        if kind == "multipart":
            boundary = b"--" + self.headers.get_boundary().encode()
            newline = b"\r\n" if body.startswith(boundary + b"\r") else b"\n"
            parts = body.split(newline + boundary)[:2]
            metadata, body = (part.split(newline * 2, 1)[1] for part in parts)
            name = json.loads(metadata)["name"]
        name = name or json.loads(body)["name"]
        self.admit("POST", name)
        if kind != "resumable":
            return self.store(name, body, self.query)
        self.server.uploads[key := str(next(_numbers))] = (name, self.query, bytearray())
        path = f"/upload/storage/v1/b/{self.bucket.name}/o?uploadType=resumable&upload_id={key}"
        return 200, b"", {"Location": f"http://{self.server.host}{path}"}

    def continue_upload(self, body):
        name, query, data = self.server.uploads[self.query["upload_id"]]
        if self.command == "DELETE":
            return 499, b"", {}
        data += body
        if self.headers["Content-Range"].rpartition("/")[2] != str(len(data)):
            return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
        del self.server.uploads[self.query["upload_id"]]
        return self.store(name, bytes(data), query)

    def store(self, name, data, query):
        self.require_generation(name, query)
        self.bucket.put(name, data)
        return 200, self.bucket.resource(name), {}
