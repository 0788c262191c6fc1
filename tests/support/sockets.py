"""Clients on bare sockets, which can stall, trickle or stop reading."""

import http.client
import json
import socket

from serving import PATIENCE


def connect(server, data=b"", buffer=None):
    """Open a connection and send `data`. `buffer` is the size of its receive buffer."""
    sock = socket.socket()
    if buffer:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
    sock.settimeout(PATIENCE)
    sock.connect(("127.0.0.1", server.port))
    sock.sendall(data)
    return sock


def head(path, length=None, *more):
    """Return the headers of a POST. With no `length`, its body is chunked."""
    size = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", "Content-Type: application/json", size, *more, "", ""]
    return "\r\n".join(lines).encode()


def post(path, fields, *more, size=0):
    """Return a whole request, with its body padded to `size` bytes."""
    body = json.dumps(fields).encode().ljust(size)
    return head(path, len(body), *more) + body


def reply_on(sock):
    reply = http.client.HTTPResponse(sock)
    reply.begin()
    return reply


def refusal_on(sock):
    """Return the status and the code of a refusal, after checking its format and that it invites a retry."""
    reply = reply_on(sock)
    error = json.loads(reply.read())["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert int(reply.headers["Retry-After"]) > 0
    return reply.status, error["code"]
