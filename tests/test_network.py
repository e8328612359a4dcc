"""Which failures may pass, and what a server or a proxy is sent."""

import errno
import functools
import gzip
import http.server
import sys
import threading
from unittest import mock

import pytest

from jaxlm.data.readers.files import RemoteFile
from jaxlm.errors import UserError, install_command
from jaxlm.network import fetch
from jaxlm.runs.remote import RemoteRun

CONTENT = b"the quick brown fox " * 50


def named(name, **fields):
    return type(name, (Exception,), fields)("refused")


@pytest.mark.parametrize(
    ("error", "status", "advice"),
    [
        (OSError("Forbidden: b/bucket/o"), 2, "credentials"),
        (named("HttpError", code=401), 2, "credentials"),
        (named("NonRetryableError"), 2, "credentials"),
        (PermissionError(errno.EACCES, "Access Denied"), 2, "credentials"),
        (named("HttpError", code=503), 75, None),
        (named("HttpError", code=429), 75, None),
        (ConnectionResetError(), 75, None),
    ],
)
def test_bad_credentials_are_a_mistake_and_an_outage_is_not(error, status, advice):
    request = mock.Mock(side_effect=error)
    for attempt in (functools.partial(fetch, what="it", pauses=(0,)), RemoteRun("memory://run").request):
        with pytest.raises(UserError, match=advice) as raised:
            attempt(request)
        assert raised.value.status == status


class Compressing(http.server.BaseHTTPRequestHandler):
    """Sends ranges of the compressed form to whoever accepts that."""

    def do_GET(self):
        self.server.paths.append(self.path)
        packs = "gzip" in self.headers.get("Accept-Encoding", "")
        content = gzip.compress(CONTENT) if packs else CONTENT
        first, last = map(int, self.headers.get("Range", f"bytes=0-{len(content)}")[6:].split("-"))
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(len(content[first : last + 1])))
        self.send_header("Content-Encoding", "gzip" if packs else "identity")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[first : last + 1])

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize("through_a_proxy", [False, True])
def test_a_range_comes_as_plain_bytes_and_through_the_proxy_that_is_set(through_a_proxy, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Compressing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.paths, address = [], f"http://127.0.0.1:{server.server_port}"
        for name in ("no_proxy", "NO_PROXY", "http_proxy", "HTTP_PROXY"):
            monkeypatch.delenv(name, raising=False)
        if through_a_proxy:
            monkeypatch.setenv("http_proxy", address)
        file = RemoteFile(f"{address}/a.txt")
        file.seek(4)
        assert file.read(11) == b"quick brown"
        assert set(server.paths) == {f"{address}/a.txt" if through_a_proxy else "/a.txt"}
        server.shutdown()


def test_the_advice_to_install_names_this_interpreter_and_never_a_package_called_jaxlm():
    assert install_command("s3") == f"{sys.executable} -m pip install 's3fs>=2025.3'"
