"""API keys: who a request comes from, and what that caller may do."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from starlette.requests import Request

from impasto.errors import RequestError
from impasto.server.errors import ApiError
from impasto.server.logs import log
from impasto.server.options import (
    ADMIN_KEY_VARIABLE,
    KEY_VARIABLE,
    WEBHOOK_SECRET_VARIABLE,
    ServeOptions,
    check_key,
    check_webhook_secret,
)
from impasto.utils.files import read_text
from impasto.utils.parsing import parse_yaml

CALLER = "impasto.caller"  # the entry of a request's scope that the guard sets
# The caller's name, which the guard also sets. The stores of jobs and voices read it, so no route can leave it out.
current_owner: ContextVar[str] = ContextVar("owner")
_ADMIN = "admin"  # the name of --admin-key
_FIELDS = ("key", "key_env", "admin", "weight", "webhook_secret", "webhook_secret_env")
_VARIABLE = re.compile(r"\$\{.*\}|\$[A-Z_][A-Z0-9_]*")  # as a shell or Docker Compose would expand it
_MIN_WEIGHT, _MAX_WEIGHT = 0.01, 100


@dataclass(frozen=True)
class Caller:
    """The holder of a key. Its name owns its jobs and voices, and is "" for --api-key or where no key is needed."""

    name: str = ""
    is_admin: bool = False
    weight: float = 1.0
    webhook_secret: str | None = field(default=None, repr=False)  # its own, in place of the server's


def caller(request: Request) -> Caller:
    found: Caller = request.scope[CALLER]
    return found


def require_admin(request: Request) -> None:
    if not caller(request).is_admin:
        remedy = "send the --admin-key, or a key that has admin: true in --api-keys"
        raise ApiError(403, "admin_key_required", f"only an admin may do this; {remedy}")


class Keys:
    """The server's keys. It takes their variables out of the environment, so that workers do not inherit them."""

    def __init__(self, options: ServeOptions) -> None:
        self._options = options
        self._variables: dict[str, str] = {}
        # Without the flags for a team, the one caller is also the operator.
        self._unnamed = Caller(is_admin=not (options.api_keys or options.admin_key))
        for name in (KEY_VARIABLE, ADMIN_KEY_VARIABLE, WEBHOOK_SECRET_VARIABLE):
            os.environ.pop(name, None)
        self._load()

    @property
    def anonymous(self) -> Caller | None:
        """The caller of a request that has no valid key, or None if such a request is refused."""
        return None if self._options.needs_key else self._unnamed

    def find(self, key: bytes) -> Caller | None:
        return self._by_digest.get(_digest(key))

    def named(self, name: str) -> Caller:
        """Return the owner of a job. One whose key has been removed since is an ordinary caller."""
        return self._by_name.get(name) or Caller(name)

    def webhook_secret(self, name: str) -> str | None:
        """Return the secret that signs the webhooks of this owner's jobs."""
        return self.named(name).webhook_secret or self._options.webhook_secret

    def reload(self) -> None:
        """Read --api-keys again. A file with a fault changes nothing."""
        try:
            self._load()
        except RequestError as error:
            log.error("The keys are unchanged, as --api-keys has a fault: %s", error.reason)
        else:
            log.info("Read --api-keys again. The keys are %s", ", ".join(filter(None, self._by_name)))

    def _load(self) -> None:
        by_digest: dict[bytes, Caller] = {}
        for key, holder in self._entries():
            if other := by_digest.get(digest := _digest(key.encode())):
                field = "api_keys" if self._options.api_keys else "admin_key"
                cause = f"{other.name or '--api-key'} and {holder.name} have the same key"
                raise RequestError(f"{cause}; give each its own", field)
            by_digest[digest] = holder
        self._by_digest, self._by_name = by_digest, {holder.name: holder for holder in by_digest.values()}

    def _entries(self) -> Iterator[tuple[str, Caller]]:
        options = self._options
        if options.api_key:
            yield options.api_key, self._unnamed
        if options.admin_key:
            yield options.admin_key, Caller(_ADMIN, is_admin=True)
        for name, entry in (_read_file(options.api_keys) if options.api_keys else {}).items():
            if name == _ADMIN and options.admin_key:
                raise RequestError(f"{name}: is the name of --admin-key; choose another", "api_keys")
            try:
                yield self._parse(name, entry if isinstance(entry, dict) else {"key": entry})
            except ValueError as error:
                raise RequestError(f"{name}: {error}", "api_keys") from None

    def _parse(self, name: str, entry: dict[object, object]) -> tuple[str, Caller]:
        """Validate an entry by hand, since a `Schema`'s errors quote values, and any of these may be a key."""
        if entry.keys() - _FIELDS:
            raise ValueError(f"has an unknown field; the fields are {', '.join(_FIELDS)}")
        if ("key" in entry) == ("key_env" in entry):
            raise ValueError("should have either key or key_env")
        is_admin, weight = entry.get("admin", False), entry.get("weight", 1)
        if not isinstance(is_admin, bool):
            raise ValueError("admin should be true or false")
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not _MIN_WEIGHT <= weight <= _MAX_WEIGHT:
            raise ValueError(f"weight should be a number from {_MIN_WEIGHT} to {_MAX_WEIGHT}")
        key, secret = check_key(self._secret(entry, "key")), self._secret(entry, "webhook_secret")
        if _VARIABLE.fullmatch(key):  # or the variable's name would be a key, which anyone can guess
            raise ValueError("looks like a variable, and the file does not expand those; write {key_env: NAME}")
        try:
            return key, Caller(name, is_admin, float(weight), None if secret is None else check_webhook_secret(secret))
        except ValueError as error:
            raise ValueError(f"webhook_secret {error}") from None

    def _secret(self, entry: dict[object, object], kind: str) -> object:
        """Return an entry's field `kind`, or the value of the variable that its field KIND_env names."""
        if f"{kind}_env" not in entry:
            return entry.get(kind)
        if kind in entry:
            raise ValueError(f"should have either {kind} or {kind}_env")
        name = str(entry[f"{kind}_env"])
        if name in os.environ:
            self._variables[name] = os.environ.pop(name)  # kept for a reload
        if name not in self._variables:
            raise ValueError(f"the variable that {kind}_env names is not set; set it")
        return self._variables[name]


def _digest(key: bytes) -> bytes:
    """Keys are looked up by digest, so that the time of a comparison tells nothing about them."""
    return hashlib.sha256(key).digest()


def _read_file(path: Path) -> dict[str, object]:
    """Return the file's entries by name. No error quotes the file, or its path, which may be a key given by mistake."""
    try:
        text = read_text(path, "api_keys")
    except RequestError as error:
        raise RequestError(f" {error.reason}".replace(f" {path} ", " the file ", 1).lstrip(), "api_keys") from None
    try:
        data = parse_yaml(text, "it")
    except RequestError as error:
        fault, remedy = "is not valid YAML", "look for a tab, a no-break space, or a key that needs quotes"
        if " twice in " in error.reason:
            fault, remedy = "repeats a name in the map", "give each name once"
        line = re.search(r" at line \d+", error.reason)
        raise RequestError(f"the file {fault}{line[0] if line else ''}; {remedy}", "api_keys") from None
    entries = data["keys"] if isinstance(data, dict) and data.keys() == {"keys"} else None
    if not entries or not isinstance(entries, dict):
        raise RequestError("the file should have only keys:, and under it a line of NAME: KEY for each", "api_keys")
    for number, name in enumerate(entries, 1):
        if not isinstance(name, str) or not re.fullmatch(r"[\w.@-]{1,64}", name):
            cause = f"the name of entry {number} should be text of up to 64 letters, digits and ._@-"
            raise RequestError(f"{cause}; change it", "api_keys")
        if name in _FIELDS and (name != _ADMIN or isinstance(entries[name], bool)):  # or its value would be a key
            raise RequestError(f"{name} is a field, and not a key's name; indent it under a name", "api_keys")
    return entries
