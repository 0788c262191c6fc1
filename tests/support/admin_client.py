"""Requests with which an admin adds LoRAs and plans to a server that was started with `ADMIN_FLAGS`."""

from contextlib import suppress
from pathlib import Path

ADMIN_FLAGS = ("--admin-key", "ops-key")
ADMIN = {"Authorization": "Bearer ops-key"}


def add(server, kind, name, source, **fields):
    """Add to "loras" or "plans" from a source, which is uploaded if it is bytes. Return the reply."""
    if isinstance(source, bytes):
        return server.http.post(f"/v1/{kind}", data={"name": name} | fields, files={"file": source}, headers=ADMIN)
    return server.http.post(f"/v1/{kind}", json={"name": name, "path": str(source)} | fields, headers=ADMIN)


def added(server, kind, name, source, **fields):
    reply = add(server, kind, name, source, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def delete(server, kind, name, **query):
    return server.http.delete(f"/v1/{kind}/{name}", params=query, headers=ADMIN)


def statuses(server, kind, **query):
    listed = server.http.get(f"/v1/{kind}", params=query, headers=ADMIN).json()["data"]
    return {entry["name"]: entry["status"] for entry in listed}


def holders(marks, name):
    """Return the file of each echo worker that has been given an addition and has kept it, by the worker's id."""
    found = {}
    for mark in marks.glob("added *"):
        with suppress(FileNotFoundError):  # its worker has just dropped the addition
            held, _, source = mark.read_text().partition(" ")
            if held == name:
                found[int(mark.name.split()[-1])] = Path(source)
    return found
