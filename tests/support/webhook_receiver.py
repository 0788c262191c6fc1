"""A real HTTP server on loopback that receives webhooks."""

import base64
import functools
import http.server
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()


def self_signed(folder):
    """Write a certificate for 127.0.0.1 and its key, and return both paths."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    request = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=receiver -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


@contextmanager
def webhook_receiver(certificate=None, key=None):
    """Record each request in `calls`. `answers` maps a path to a status, or to a function that writes the reply."""
    calls, answers, closed = [], {}, threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = answers.get(self.path, 204)
            calls.append(SimpleNamespace(path=self.path, headers=dict(self.headers), body=body))
            with suppress(ConnectionError):
                if callable(answer):
                    answer(self.wfile)
                else:
                    self.send_response(answer)
                    self.end_headers()

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        if certificate:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(certificate, key)
            site.socket = tls.wrap_socket(site.socket, server_side=True)
        threading.Thread(target=functools.partial(site.serve_forever, 0.05), daemon=True).start()
        host = f"127.0.0.1:{site.server_port}"
        url = f"{'https' if certificate else 'http'}://{host}"
        try:
            yield SimpleNamespace(host=host, url=url, calls=calls, answers=answers, closed=closed)
        finally:
            closed.set()
            site.shutdown()
