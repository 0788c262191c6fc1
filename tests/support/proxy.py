"""A real reverse proxy on loopback, which serves one server under a path prefix."""

import functools
import http.client
import http.server
import shutil
import threading
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace


@contextmanager
def proxy(server, prefix, strips):
    """Pass on the paths under `prefix`, with or without it. Any other gets 404, and is recorded in `lost`."""
    lost = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not f"{self.path}/".startswith(f"{prefix}/"):
                lost.append(self.path)
                return self.send_error(404)
            path = (self.path.removeprefix(prefix) or "/") if strips else self.path
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as upstream, suppress(ConnectionError):
                upstream.request(self.command, path, body, dict(self.headers))
                reply = upstream.getresponse()
                self.send_response_only(reply.status)
                for name, value in reply.getheaders():
                    if name.lower() not in ("transfer-encoding", "connection"):
                        self.send_header(name, value)
                self.end_headers()
                shutil.copyfileobj(reply, self.wfile)

        do_POST = do_DELETE = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=functools.partial(site.serve_forever, 0.05), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{site.server_port}{prefix}", lost=lost)
        finally:
            site.shutdown()
