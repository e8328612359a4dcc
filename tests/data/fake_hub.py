"""A stand-in for the Hugging Face Hub, on loopback, that serves one data set and fails on request.

`python -m tests.data.fake_hub FOLDER` serves the Parquet files there as slowly as the real one, for the benchmark.
"""

import hashlib
import http.server
import io
import json
import random
import re
import sys
import threading
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet

NAME = "HuggingFaceTB/smollm-corpus"
LATENCY_SECONDS = 0.1
REQUESTS_IN_FIVE_MINUTES = 3000
CARD = {
    "configs": [
        {"config_name": name, "data_files": [{"split": "train", "path": f"{name}/train-*"}]}
        for name in ("cosmopedia-v2", "python-edu")
    ]
}


def cosmopedia_shard(texts, prompt_bytes=4):
    rows = [
        {
            "prompt": random.Random(text).randbytes(prompt_bytes).hex(),
            "text": text,
            "token_length": len(text),
            "audience": "all",
            "format": "story",
            "seed_data": "web",
        }
        for text in texts
    ]
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer, row_group_size=20)
    return buffer.getvalue()


class FakeHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.main = None
        self.downloads = []
        self.sent = 0
        self.ranges = True
        self.fault = lambda path: None
        """Returns a status to answer with, "cut", or None."""

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients hang up on purpose
            super().handle_error(request, client_address)

    def commit(self, shards, prompt_bytes=4):
        files = {
            f"cosmopedia-v2/train-{n:05d}-of-{len(shards):05d}.parquet": cosmopedia_shard(t, prompt_bytes)
            for n, t in enumerate(shards)
        }
        files["python-edu/train-00000-of-00001.parquet"] = cosmopedia_shard(["pass"])
        files["README.md"] = f"---\n{json.dumps(CARD)}\n---\n".encode()
        self.main = hashlib.sha1(repr((self.url, shards, prompt_bytes)).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = unquote(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        path = unquote(urlsplit(self.path).path)
        fault = self.server.fault(path)
        status, headers, content = (fault, {}, b"") if isinstance(fault, int) else self._answer(path, body)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent += len(content)
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_HEAD = do_POST = do_GET

    def _answer(self, path, body):
        match = re.fullmatch(
            rf"(?:/api)?(?:/datasets|/models)?/{NAME}(?:/(revision|tree|paths-info|resolve)/([^/]+)/?(.*))?", path
        )
        if match is None:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        verb, commit, rest = match[1], self.server.main if match[2] in (None, "main") else match[2], match[3]
        if (files := self.server.commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        entries = {name.partition("/")[0]: {"type": "directory"} for name in files}
        entries |= {name: {"type": "file", "size": len(content)} for name, content in files.items()}
        entries = {name: {**entry, "path": name, "oid": commit} for name, entry in entries.items()}
        if verb in (None, "revision"):
            reply = {"id": NAME, "sha": commit, "cardData": CARD, "siblings": [{"rfilename": name} for name in files]}
        elif verb == "paths-info":
            reply = [entries[name] for name in re.findall(r"paths=([^&]*)", body) if name in entries]
        elif rest and rest not in entries:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        elif verb == "tree":
            deep = "recursive=true" in self.path.lower()
            reply = [e for name, e in entries.items() if name.rpartition("/")[0] == rest or (deep and not rest)]
        else:
            return self._download(rest, files[rest], commit)
        return 200, {"Content-Type": "application/json"}, json.dumps(reply).encode()

    def _download(self, name, content, commit):
        self.server.downloads.append(name)
        headers = {"ETag": f'"{hashlib.sha1(f"{commit} {name}".encode()).hexdigest()}"', "X-Repo-Commit": commit}
        if self.server.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 206, headers, memoryview(content)[int(wanted[1]) : int(wanted[2] or len(content)) + 1]
        return 200, headers, content

    def log_message(self, *arguments):
        pass


def serve_slowly(folder):
    """Prints its address, and then the number of file requests so far for each line that it is given."""
    times = []

    def delay(path):
        time.sleep(LATENCY_SECONDS)
        if "/resolve/" not in path:
            return None
        times.append(time.monotonic())
        return 429 if sum(then > times[-1] - 300 for then in times) > REQUESTS_IN_FIVE_MINUTES else None

    with FakeHub() as hub:
        files = hub.commits[hub.commit([])]
        files |= {f"cosmopedia-v2/{file.name}": file.read_bytes() for file in folder.glob("*.parquet")}
        hub.fault = delay
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        print(hub.url, flush=True)
        for _ in sys.stdin:
            print(len(times), flush=True)


if __name__ == "__main__":
    serve_slowly(Path(sys.argv[1]))
