"""A child for the tests of places. It does as it is told over its channel."""

import os
import socket
import sys
import time
from contextlib import suppress

from impasto.runtime import ipc
from impasto.runtime.process import own_host, peer_launchers

channel = socket.socket(fileno=int(sys.argv[1]))
while True:
    try:
        (order, value), _ = ipc.read(channel)
    except EOFError:
        sys.exit(0)
    if order == "echo":
        ipc.write(channel, value)
    elif order == "describe":
        hosts = [place.host for place in peer_launchers()]
        facts = {"pid": os.getpid(), "host": own_host(), "beside": hosts, "ray": "ray" in sys.modules}
        ipc.write(channel, facts | {"env": {name: os.environ.get(name) for name in value or ()}})
    elif order == "look up":  # as torch's TCPStore does
        with suppress(OSError):
            socket.getnameinfo((f"::ffff:{own_host()}", 0, 0, 0), socket.NI_NUMERICSERV)
    elif order == "start":
        others = [place.start("scripted_child", None, {"PYTHONPATH": os.environ["PYTHONPATH"]}) for place in peer_launchers()]
    elif order == "pass":
        index, message = value
        ipc.write(others[index].channel, message)
        ipc.write(channel, ipc.read(others[index].channel)[0])
    elif order == "kill":
        others[value].kill()
    elif order == "wait":
        ipc.write(channel, others[value].wait())
    elif order == "say":
        print(value, file=sys.stderr)
        ipc.write(channel, None)
    elif order == "fail":
        ipc.write(channel, value)
        raise SystemExit("the last words")
    elif order == "hang":
        ipc.write(channel, os.getpid())
        time.sleep(600)
