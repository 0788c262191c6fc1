"""A real Ray cluster on this machine, which neither reaches for nor listens on any address but loopback.

Ray listens on every interface unless a node's address is 127.0.0.1. So the nodes share that address, and get their
own (127.0.0.2 and up) only where loopback is all there is, as under `unshare -rn`.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import ray_node

# Ray reads these once, so they are set before anything imports it. Servers that the tests start inherit them.
assert "ray" not in sys.modules
os.environ.pop("RAY_ADDRESS", None)
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, its own address is then not found by a route to 8.8.8.8
    RAY_ENABLE_AUTO_CONNECT="0",
    RAY_AUTH_MODE="token",
    RAY_AUTH_TOKEN=secrets.token_hex(32),
    no_grpc_proxy="127.0.0.0/8",
)
# torch's TCPStore asks a name server about each address that it connects to, even on loopback. With this, glibc reads
# only /etc/hosts. It is not for the tests' own process, which downloads models.
NO_DNS = {"RES_OPTIONS": "attempts:0"}
SYSTEM = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
    "health_check_failure_threshold": 3,  # a killed node refuses at once; a busy one still has 10 s for each
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "enable_metrics_collection": False,
    "memory_monitor_refresh_ms": 0,
}


def only_loopback():
    return all(name == "lo" or not state.isup for name, state in psutil.net_if_stats().items())


class Node:
    """A raylet with its own object store, agents and workers, all in one session."""

    def __init__(self, cluster, cpus, gpus, env):
        number = len(cluster.nodes)
        self.host = f"127.0.0.{number + 2}" if only_loopback() else "127.0.0.1"
        settings = {
            "node_ip_address": self.host,
            "num_cpus": cpus,
            "num_gpus": gpus,
            "resources": {"TPU": 0},  # finding one would ask a metadata address
            "object_store_memory": 150 << 20,
            "temp_dir": str(cluster.folder),
            "include_log_monitor": False,
            "include_dashboard": False,
            "no_monitor": True,
            **({"gcs_address": cluster.address} if number else {"_system_config": SYSTEM}),
        }
        home = Path.home()
        caches = {"HF_HOME": str(home / ".cache/huggingface"), "PYTHONUSERBASE": str(home / ".local")}
        env = caches | os.environ | {"HOME": str(cluster.folder)} | NO_DNS | env
        env.pop("CUDA_VISIBLE_DEVICES", None)  # its GPUs are only numbers
        self.log = cluster.folder / f"node-{number}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, ray_node.__file__, json.dumps(settings)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=env,
                cwd=cluster.folder,
                start_new_session=True,
            )

    def await_start(self):
        for line in self.process.stdout:
            if line.startswith(b'["'):
                self.id, address = json.loads(line)
                return address
        raise RuntimeError(f"a Ray node did not start:\n{self.log.read_text()}")

    @property
    def alive(self):
        return self.process.returncode is None

    def processes(self):
        return [process for process in psutil.process_iter() if self.holds(process.pid)]

    def holds(self, pid):
        return self.alive and ray_node.session_of(pid) == self.process.pid

    def kill(self):
        """Kill all of the node's processes at once, as when a machine fails."""
        if self.alive:
            ray_node.kill_session(self.process.pid)
            self.process.communicate()


class RayCluster:
    """A local Ray cluster. `nodes[0]` is the head, to which clients attach, so kill only the others."""

    def __init__(self, cpus=(2, 2), gpus=0, env=None):
        """Start a node for each of `cpus`. `env` overrides the nodes' environment."""
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # short, for the sockets' sake
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")  # with this, a head asks no metadata address
        self.nodes, self._env = [], env or {}
        try:
            for count in cpus:
                self.add_node(count, gpus)
        except BaseException:
            self.close()
            raise

    def add_node(self, cpus=2, gpus=0, env=None):
        self.nodes.append(node := Node(self, cpus, gpus, self._env | (env or {})))
        self.address = node.await_start()
        return node

    def node_of(self, pid):
        return next(node for node in self.nodes if node.holds(pid))

    def close(self):
        if (ray := sys.modules.get("ray")) and ray.is_initialized():
            from impasto.runtime.ray.placement import release_all

            if ray.get_runtime_context().gcs_address == getattr(self, "address", None):
                release_all()
                ray.shutdown()
        for node in reversed(self.nodes):
            node.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@pytest.fixture(scope="module")
def ray_cluster():
    """Yield a cluster of two nodes with two CPUs each. A test that kills the second must add another."""
    with RayCluster() as cluster:
        yield cluster
