"""A real HTTP server on loopback, for testing which URLs the product fetches."""

import functools
import http.server
import threading
from contextlib import contextmanager
from types import SimpleNamespace


@contextmanager
def web_site(pages):
    """Serve `pages`, and record each requested path in `asked`."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            path, _, target = self.path.partition("?to=")
            self.send_response(200 if path in pages else 302 if path in ("/away", "/loop") else 404)
            self.send_header("Location", target or path)
            self.end_headers()
            self.wfile.write(pages.get(path, b""))

        do_HEAD = do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=functools.partial(site.serve_forever, 0.05), daemon=True).start()
        host = f"127.0.0.1:{site.server_port}"
        yield SimpleNamespace(host=host, url=f"http://{host}", asked=asked)
        site.shutdown()
