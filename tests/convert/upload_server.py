"""A stand-in for the Hub's upload API, on loopback."""

import contextlib
import http.server
import json

from jaxlm.threads import in_background


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        old = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in self.server.files]
        self.reply(old if "/tree/" in self.path else {"name": "me", "id": "me/mine", "sha": "0" * 40, "siblings": []})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = f"{self.server.url}/me/mine"
        if self.path.endswith("/create"):
            self.server.created = json.loads(body)
        if "/commit/" in self.path:
            if self.server.refusing:
                return self.reply({"error": "no room"}, 403)
            self.server.commit += [json.loads(line) for line in body.splitlines()]
        files = json.loads(body)["files"] if "/preupload/" in self.path else []
        modes = [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]
        return self.reply({"url": url, "files": modes, "commitUrl": f"{url}/commit/{'1' * 40}", "commitOid": "1" * 40})

    def reply(self, value, status=200):
        content = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serve_uploads():
    """Yields the server. Its `files` name what its one repository holds, and its `commit` collects what is sent."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files = []
        server.commit = []
        server.refusing = False
        in_background(lambda: server.serve_forever(poll_interval=0.01), name="upload-server")
        try:
            yield server
        finally:
            server.shutdown()
