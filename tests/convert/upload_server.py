"""A stand-in for the Hub's upload API, on loopback."""

import contextlib
import http.server
import json
import threading


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        old = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in self.server.files]
        self.reply(old if "/tree/" in self.path else {"name": "me", "id": "me/mine", "sha": "0" * 40, "siblings": []})

    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"])), f"{self.server.url}/me/mine"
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
        self.send_response(status)
        self.send_header("Content-Length", str(len(content := json.dumps(value).encode())))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serve_uploads():
    """The server's `files` are the names that its one repository holds, and `commit` gets what is sent."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.commit, server.refusing = [], [], False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
