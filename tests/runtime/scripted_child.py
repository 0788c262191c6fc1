"""A child process for the launcher tests, which carries out the commands that it reads from its socket."""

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
        (command, value), _ = ipc.read(channel)
    except EOFError:
        sys.exit(0)
    if command == "echo":
        ipc.write(channel, value)
    elif command == "describe":
        hosts = [launcher.host for launcher in peer_launchers()]
        facts = {"pid": os.getpid(), "host": own_host(), "peer_hosts": hosts, "ray": "ray" in sys.modules}
        ipc.write(channel, facts | {"env": {name: os.environ.get(name) for name in value or ()}})
    elif command == "look up":  # as torch's TCPStore does
        with suppress(OSError):
            socket.getnameinfo((f"::ffff:{own_host()}", 0, 0, 0), socket.NI_NUMERICSERV)
    elif command == "start":
        peers = [
            launcher.start("scripted_child", None, {"PYTHONPATH": os.environ["PYTHONPATH"]})
            for launcher in peer_launchers()
        ]
    elif command == "pass":
        index, message = value
        ipc.write(peers[index].sock, message)
        ipc.write(channel, ipc.read(peers[index].sock)[0])
    elif command == "kill":
        peers[value].kill()
    elif command == "wait":
        ipc.write(channel, peers[value].wait())
    elif command == "say":
        print(value, file=sys.stderr)
        ipc.write(channel, None)
    elif command == "fail":
        ipc.write(channel, value)
        raise SystemExit("the last words")
    elif command == "hang":
        ipc.write(channel, os.getpid())
        time.sleep(600)
