"""The receiving end of every edge that leads into a process: a thread for each."""

import functools
import select
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

from impasto.graph.transport.codec import unpack
from impasto.graph.transport.link import REPLY, Frame, Hello, Receiver
from impasto.graph.transport.relay import RelayReceiver, open_inlet
from impasto.runtime import ipc
from impasto.runtime.ray import tunnel_client


class Port:
    def __init__(self, listener: socket.socket | None, receivers: Mapping[str, Receiver]) -> None:
        """With no listener, the edges come by way of a cluster, for as long as the process lives."""
        self._listener, self._receivers = listener, receivers
        self._readers: dict[socket.socket, threading.Thread] = {}
        self._closed = False
        self._acceptor = ipc.spawn("port", self._accept)

    def close(self) -> None:
        assert self._listener
        self._closed = True
        with socket.socket(socket.AF_UNIX) as knock, suppress(OSError):
            knock.connect(self._listener.getsockname())  # not every system wakes `accept` at a shutdown
        ipc.hang_up(self._listener)
        self._acceptor.join()
        for sock, reader in list(self._readers.items()):
            ipc.hang_up(sock)
            if reader is not threading.current_thread():
                reader.join(5)  # it may be inside a client's listener

    def _accept(self) -> None:
        while not self._closed:
            try:
                sock = ipc.blocking(self._listener.accept()[0] if self._listener else tunnel_client.answer())
            except EOFError:
                return
            except OSError:
                time.sleep(0 if self._closed else 0.1)  # out of descriptors, for now
                continue
            self._readers[sock] = threading.Thread(None, self._read, "impasto-graph-edge", (sock,), daemon=True)
            self._readers[sock].start()

    def _read(self, sock: socket.socket) -> None:
        try:
            hello: Hello = ipc.read(sock, Hello)[0]
            receiver = self._receivers[hello.target]
            release, gone = functools.partial(_reply, sock, False), functools.partial(_hung_up, sock)
            with closing(open_inlet(hello.relay, receiver.relay, release, gone)) as inlet:
                while True:
                    _receive(sock, hello.source, inlet, receiver)
        except (EOFError, KeyError, ValueError, MemoryError):  # gone, or not one of ours
            pass
        finally:
            sock.close()
            del self._readers[sock]


def _receive(sock: socket.socket, source: str, inlet: RelayReceiver, receiver: Receiver) -> None:
    """One message. A function of its own, so that no variable keeps a slot on loan while the edge is idle."""
    found: list[Any] = []
    failure: Exception | None = None
    frame, fds = ipc.read(sock, Frame)
    while frame.ticket is not None:
        try:
            found = inlet.take(frame.ticket, fds) or []
        except Exception as error:  # out of memory, say: the edge itself is still good
            failure = failure or error
        frame, fds = ipc.read(sock, Frame)
    ack = functools.partial(_reply, sock, True, frame.header.lane)
    try:
        if failure:
            raise failure
        value = None if frame.body is None else unpack(frame.body, found)
    except Exception as error:
        ack()
        receiver.fail(frame.header.number, error)
    else:
        receiver.deliver(source, frame.header, value, ack)


def _hung_up(sock: socket.socket) -> bool:
    """Even if there is still something to read."""
    poller = select.poll()
    poller.register(sock, getattr(select, "POLLRDHUP", select.POLLHUP))
    return bool(poller.poll(0))


def _reply(sock: socket.socket, is_credit: bool, number: int | None) -> None:
    # One small write is atomic. A lock would not do, as the garbage collector calls this from anywhere.
    if number is not None:
        with suppress(OSError):
            sock.send(REPLY.pack(is_credit, number))
