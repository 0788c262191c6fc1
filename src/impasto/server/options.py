"""The options of `impasto serve` that concern the server and not the model."""

import base64
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from impasto.errors import RequestError
from impasto.options import WorkerOptions
from impasto.runtime.ray.connection import check_address
from impasto.server.protocol import Data
from impasto.utils.schema import Float, Int, Schema, Texts, UserPath

KEY_VARIABLE = "IMPASTO_API_KEY"
ADMIN_KEY_VARIABLE = "IMPASTO_ADMIN_KEY"
WEBHOOK_SECRET_VARIABLE = "IMPASTO_WEBHOOK_SECRET"
AUTO, EXACT = "auto", "exact"  # the qualities that need no plan
_NEEDS = {"min_replicas": "max_replicas", "scale_down_delay": "max_replicas", "ray_cpus": "ray_address"}

Count = Annotated[Int, Field(ge=1, le=4096)]


def check_key(key: object) -> str:
    """Return a valid API key, or raise a ValueError that does not quote it."""
    if not isinstance(key, str):
        raise ValueError("should be text; put the key in quotes")
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError("should be one or more ASCII characters, with no spaces")
    return key


def check_webhook_secret(secret: object) -> str:
    """Return a secret that every verifier reads as the same bytes, or raise a ValueError that does not quote it."""
    if isinstance(secret, str) and secret.startswith("whsec_"):
        with suppress(ValueError):
            if len(base64.b64decode(secret.removeprefix("whsec_"), validate=True)) >= 24:
                return secret
    raise ValueError("should be whsec_ and 24 or more bytes in base64, such as whsec_$(openssl rand -base64 32)")


class Limits(Schema):
    """The limits on what a client may send or ask for."""

    max_body_mb: Float = Field(
        64, gt=0, le=1e6, description="of a request's body, and of all that it fetches (default: 64)"
    )
    max_decoded_mb: Float = Field(
        2048, gt=0, le=1e6, description="of a request's files together, once decoded (default: 2048)"
    )
    max_pixels: Int = Field(4096**2, ge=1, description="of an image or frame, made or sent (default: 4096 x 4096)")
    max_frames: Int = Field(512, ge=1, description="of a video, made or sent (default: 512)")
    max_steps: Int = Field(1000, ge=1, description="denoising steps (default: 1000)")
    max_outputs: Int = Field(10, ge=1, description="of one request (default: 10)")
    max_audio_length: Float = Field(600, gt=0, description="in seconds, made or sent (default: 600)")
    max_call_seconds: Float | None = Field(
        None, gt=0, le=1e6, description="of one denoiser or VAE call (default: from 60, by the model's default size)"
    )
    max_queue_size: Int = Field(256, ge=1, description="unfinished jobs, past which the answer is 429 (default: 256)")
    max_connections: Int | None = Field(None, ge=8, description="open at once (default: 4096, if ulimit -n allows)")
    max_upload_mb: Float | None = Field(
        None, gt=0, le=1e7, description="of all uploads and queued inputs together (default: 8 x --max-body-mb, or 512)"
    )
    max_unsent_mb: Float = Field(1024, gt=0, le=1e7, description="of all replies that are not yet read (default: 1024)")
    receive_timeout: Float = Field(
        30, gt=0, le=1e6, description="seconds that a request's headers may take, or its body may stall (default: 30)"
    )
    send_timeout: Float = Field(60, gt=0, le=1e6, description="seconds that a client may read nothing (default: 60)")

    @model_validator(mode="after")
    def _check_upload_room(self) -> Self:
        if self.max_upload_mb is not None and self.max_upload_mb < self.max_body_mb:
            raise RequestError(f"is under --max-body-mb, which is {self.max_body_mb:g}; raise it", "max_upload_mb")
        return self

    @property
    def body_bytes(self) -> int:
        return int(self.max_body_mb * 2**20)

    @property
    def decoded_bytes(self) -> int:
        return int(self.max_decoded_mb * 2**20)

    @property
    def upload_bytes(self) -> int:
        return int((self.max_upload_mb or max(512, 8 * self.max_body_mb)) * 2**20)

    @property
    def unsent_bytes(self) -> int:
        return int(self.max_unsent_mb * 2**20)


class Replicas(Schema):
    """The options that set the number of replicas, and whether they run on Ray."""

    dp_size: Count | None = Field(None, description="copies of the model, among which --num-gpus is divided")
    min_replicas: Count | None = Field(None, description="with --max-replicas, the fewest (default: 1)")
    max_replicas: Count | None = Field(None, description="add and remove replicas with the queue, up to this many")
    scale_down_delay: Float | None = Field(None, ge=0, description="seconds that a spare replica stays (default: 300)")
    ray_address: str | None = Field(None, description="run the workers on this Ray cluster: HOST:PORT, or auto")
    ray_cpus: Count | None = Field(None, description="CPUs, and so threads, for each rank on Ray (default: 1)")

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
        if self.dp_size and self.max_replicas:
            raise RequestError("is a fixed number of replicas; drop it, or --max-replicas", "dp_size")
        for field, needed in _NEEDS.items():
            if getattr(self, field) is not None and getattr(self, needed) is None:
                raise RequestError(f"needs --{needed.replace('_', '-')}; give that too, or drop it", field)
        if self.replicas[0] > self.replicas[1]:
            raise RequestError(f"is over --max-replicas, which is {self.max_replicas}; lower it", "min_replicas")
        if self.ray_address is not None:
            check_address(self.ray_address)
        return self

    @property
    def replicas(self) -> tuple[int, int]:
        """The minimum and maximum number of replicas."""
        return self.dp_size or self.min_replicas or 1, self.dp_size or self.max_replicas or 1

    @property
    def replicas_field(self) -> str:
        return "max_replicas" if self.max_replicas else "dp_size"


class Sharing(Schema):
    """The options that set how models share devices."""

    max_device_memory_gb: Float | None = Field(
        None, gt=0, le=1e6, description="of each device, for all models together (default: what is free at the start)"
    )
    max_host_memory_gb: Float | None = Field(
        None, ge=0, le=1e6, description="for models that sleep, offload or run on the CPU (default: what is free)"
    )
    pinned: bool = Field(False, description="never swap the model out for another; set it in the --models file")

    @property
    def caps_memory(self) -> bool:
        return self.max_device_memory_gb is not None or self.max_host_memory_gb is not None


class ServeOptions(Replicas, Sharing, WorkerOptions, Limits):
    """All the serving options."""

    host: str = Field("127.0.0.1", min_length=1, description="the address to listen on (default: 127.0.0.1)")
    port: Int = Field(30000, ge=0, le=65535, description="0 takes any free one (default: 30000)")
    api_key: str | None = Field(None, description=f"needed for all but /health (default: ${KEY_VARIABLE})")
    api_keys: UserPath | None = Field(None, description="a YAML file of named keys, each of which sees only its jobs")
    admin_key: str | None = Field(
        None, description=f"needed to sleep, wake, or change LoRAs and plans (default: ${ADMIN_KEY_VARIABLE})"
    )
    state_dir: UserPath | None = Field(None, description="for jobs and outputs (default: in ~/.local/state/impasto)")
    models: UserPath | None = Field(None, description="a YAML or JSON file of several models, in place of MODEL")
    plan: Texts = Field([], description=f"NAME=FILE or NAME={EXACT}, which a request picks with quality=NAME")
    allowed_media_domains: Texts = Field([], description="HOST or HOST:PORT, from which input URLs may be fetched")
    allowed_webhook_hosts: Texts = Field([], description="HOST or HOST:PORT, to which jobs' webhooks may be sent")
    webhook_secret: str | None = Field(
        None, description=f"whsec_BASE64, which signs webhooks (default: ${WEBHOOK_SECRET_VARIABLE})"
    )
    webhook_retry_hours: Float = Field(
        72, ge=0, le=1e6, description="how long after a job's end its webhook is retried (default: 72)"
    )
    allowed_origins: Texts = Field([], description="SCHEME://HOST[:PORT] of web pages that may call the server, or *")
    root_path: str = Field("", description="the path prefix, such as /images, under which a proxy serves the server")
    model_alias: Texts = Field([], description="more names that requests may give as their model, such as dall-e-3")
    retention_hours: Float = Field(24, gt=0, le=1e6, description="how long a finished job is kept (default: 24)")
    retention_gb: Float = Field(10, gt=0, le=1e6, description="past this, the oldest outputs go first (default: 10)")
    recover_jobs: bool = Field(False, description="rebuild a lost or damaged jobs.sqlite from the stored outputs")
    max_checkpoint_gb: Float = Field(
        10, ge=0, le=1e6, description="of the checkpoints from which stored jobs resume; 0 keeps none (default: 10)"
    )
    drain_timeout: Float = Field(60, ge=0, description="seconds that SIGTERM leaves for jobs to finish (default: 60)")
    stall_timeout: Float = Field(1800, gt=0, description="seconds without a step that end a worker (default: 1800)")
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="info logs each request")

    @field_validator("api_key", "admin_key", mode="before")
    @classmethod
    def _check_key(cls, key: object) -> str | None:
        return None if key is None else check_key(key)

    @field_validator("webhook_secret", mode="before")
    @classmethod
    def _check_webhook_secret(cls, secret: object) -> str | None:
        return None if secret is None else check_webhook_secret(secret)

    @field_validator("api_keys", mode="before")
    @classmethod
    def _check_keys_file(cls, path: object) -> object:
        if not isinstance(path, str | Path | None):  # pydantic's own error would quote the keys
            raise ValueError("should be the path of a file; move the keys into one")
        return path

    @field_validator("plan")
    @classmethod
    def _check_plans(cls, entries: list[str]) -> list[str]:
        taken = {AUTO, EXACT}
        for entry in entries:
            if not (found := re.fullmatch(r"([\w.-]+)=.+", entry)):
                raise ValueError(f"should be NAME=FILE, such as low=plan.json, not {entry!r}")
            if found[1] in taken:
                raise ValueError(f"the name {found[1]} is taken; choose another")
            taken.add(found[1])
        return entries

    @field_validator("allowed_media_domains", "allowed_webhook_hosts")
    @classmethod
    def _check_hosts(cls, hosts: list[str]) -> list[str]:
        for host in hosts:
            if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?", host):
                raise ValueError(f"should be HOST or HOST:PORT, not {host!r}")
        return [host.lower() for host in hosts]

    @field_validator("allowed_origins")
    @classmethod
    def _check_origins(cls, origins: list[str]) -> list[str]:
        """Spell each origin as a browser does: in lower case, with no default port and no slash at the end."""
        for origin in origins:
            if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://([\w.-]+|\[[\da-f:]+\])(:\d+)?/?", origin.lower(), re.ASCII):
                raise ValueError(f"should be SCHEME://HOST[:PORT], such as http://localhost:3000, or *, not {origin!r}")
        return [re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", origin.lower().rstrip("/")) for origin in origins]

    @field_validator("root_path")
    @classmethod
    def _check_root_path(cls, path: str) -> str:
        if not re.fullmatch(r"(/[\w~-][\w.~-]*)*/?", path, re.ASCII):
            raise ValueError(f"should be a path such as /images, of letters, digits and ._~-, not {path!r}")
        return path.rstrip("/")

    @field_validator("model_alias")
    @classmethod
    def _check_aliases(cls, names: list[str]) -> list[str]:
        for name in names:
            if not name.strip() or not name.isprintable():
                raise ValueError(f"should be a name, such as dall-e-3, not {name!r}")
        return names

    @model_validator(mode="after")
    def _check_any_origin(self) -> Self:
        if "*" in self.allowed_origins and not self.needs_key:
            cause = "* would let every site that you visit use the server"
            raise RequestError(f"{cause}; set --api-key too, or name the origins", "allowed_origins")
        return self

    @model_validator(mode="after")
    def _check_webhooks(self) -> Self:
        if self.allowed_webhook_hosts and not (self.webhook_secret or self.api_keys):  # each key may have its own
            remedy = f"give --webhook-secret, or set ${WEBHOOK_SECRET_VARIABLE}"
            raise RequestError(f"needs a secret to sign with; {remedy}", "allowed_webhook_hosts")
        return self

    @model_validator(mode="after")
    def _check_call_seconds(self) -> Self:
        if (self.max_call_seconds or 0) > self.stall_timeout:
            cause = f"--stall-timeout ends a call after {self.stall_timeout:g} s"
            raise RequestError(f"{cause}; raise that too", "max_call_seconds")
        return self

    @field_validator("log_level", mode="before")
    @classmethod
    def _lowercase(cls, level: object) -> object:
        return level.lower() if isinstance(level, str) else level

    @property
    def needs_key(self) -> bool:
        """Whether every caller needs a key. By itself, --admin-key guards only the admin's routes."""
        return bool(self.api_key or self.api_keys)

    @property
    def limits(self) -> Data:
        return Limits.pick(self.given())

    @property
    def plans(self) -> dict[str, str]:
        return dict(entry.split("=", 1) for entry in self.plan)

    def folder_for(self, model: str, port: int) -> Path:
        """Return the state folder: by default one per model and port, so that two servers can run and restart."""
        home = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
        stem = re.sub(r"[^\w.-]+", "-", model)[-80:]
        return (self.state_dir or home / "impasto" / f"{stem}-{port}").absolute()
