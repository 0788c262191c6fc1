"""The receiving end of the edges that lead into a process."""

import functools
import select
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress

from impasto.graph.transport.codec import unpack
from impasto.graph.transport.link import REPLY, Frame, Hello, MessageHandler
from impasto.graph.transport.relay import Peer, RelayReceiver, import_backend
from impasto.graph.transport.tensors import Tensor
from impasto.runtime import ipc
from impasto.runtime.ray import peers


class Port:
    """Accepts a process's incoming edges, and reads each on its own thread.

    With no `listener`, connections come through the Ray tunnel for as long as the process lives.
    """

    def __init__(self, listener: socket.socket | None, handlers: Mapping[str, MessageHandler]) -> None:
        self._listener, self._handlers = listener, handlers
        self._readers: dict[socket.socket, threading.Thread] = {}
        self._closed = False
        self._acceptor = ipc.spawn("port", self._accept)

    def close(self) -> None:
        assert self._listener
        self._closed = True
        with socket.socket(socket.AF_UNIX) as wakeup, suppress(OSError):
            wakeup.connect(self._listener.getsockname())  # not every system wakes `accept` at a shutdown
        ipc.hang_up(self._listener)
        self._acceptor.join()
        for sock, reader in list(self._readers.items()):
            ipc.hang_up(sock)
            if reader is not threading.current_thread():
                reader.join(5)  # it may be inside a client's listener

    def _accept(self) -> None:
        while not self._closed:
            try:
                sock = ipc.blocking(self._listener.accept()[0] if self._listener else peers.accept())
            except EOFError:
                return
            except OSError:
                time.sleep(0 if self._closed else 0.1)  # out of file descriptors; try again
                continue
            self._readers[sock] = threading.Thread(None, self._read, "impasto-graph-edge", (sock,), daemon=True)
            self._readers[sock].start()

    def _read(self, sock: socket.socket) -> None:
        try:
            hello: Hello = ipc.read(sock, Hello)[0]
            handler = self._handlers[hello.target]
            sender = Peer(hello.relay, functools.partial(_reply, sock, False), functools.partial(_disconnected, sock))
            _, make_receiver = import_backend(hello.relay.backend)
            with closing(make_receiver(handler.relay, sender)) as relay:
                while True:
                    _receive(sock, hello.source, relay, handler)
        except (EOFError, KeyError, ValueError, MemoryError):  # the sender is gone, or is not part of this graph
            pass
        finally:
            sock.close()
            del self._readers[sock]


def _receive(sock: socket.socket, source: str, relay: RelayReceiver, handler: MessageHandler) -> None:
    """Receive one message. As a separate function, it leaves no local that pins shared memory on an idle edge."""
    tensors: list[Tensor] = []
    failure: Exception | None = None
    frame, fds = ipc.read(sock, Frame)
    while frame.control is not None:
        try:
            tensors = relay.receive(frame.control, fds) or []
        except Exception as error:  # such as out of memory: only this request fails
            failure = failure or error
        frame, fds = ipc.read(sock, Frame)
    ack = functools.partial(_reply, sock, True, frame.header.flow)
    try:
        if failure:
            raise failure
        value = None if frame.body is None else unpack(frame.body, tensors)
    except Exception as error:
        ack()
        handler.fail(frame.header.number, error)
    else:
        handler.deliver(source, frame.header, value, ack)


def _disconnected(sock: socket.socket) -> bool:
    """Whether the peer has closed the socket, even if unread data remains."""
    poller = select.poll()
    poller.register(sock, getattr(select, "POLLRDHUP", select.POLLHUP))
    return bool(poller.poll(0))


def _reply(sock: socket.socket, is_credit: bool, number: int | None) -> None:
    # One small write is atomic. A lock could deadlock, as the garbage collector may call this at any point.
    if number is not None:
        with suppress(OSError):
            sock.send(REPLY.pack(is_credit, number))
