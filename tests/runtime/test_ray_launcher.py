"""Launching child processes on a real two-node Ray cluster."""

import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from impasto.errors import RequestError
from impasto.runtime import ipc
from impasto.runtime.process import own_host, peer_launchers
from impasto.runtime.ray.connection import connect

from ray_cluster import RayCluster, only_loopback

pytestmark = pytest.mark.long

ENV = {"PYTHONPATH": str(Path(__file__).parent)}


@pytest.fixture(scope="module")
def nodes():
    with RayCluster(gpus=2) as started:
        yield started


@pytest.fixture
def cluster(nodes):
    return connect(nodes.address)


def start(launcher, **env):
    child = launcher.start("scripted_child", None, ENV | env)
    child.sock.settimeout(60)
    return child


def tell(child, command, value=None):
    ipc.write(child.sock, [command, value])


def ask(child, command, value=None):
    tell(child, command, value)
    return ipc.read(child.sock)[0]


def ends(pid):
    for _ in range(300):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_a_channel_is_ordered_and_bounded_and_keeps_the_last_message(cluster, capsys):
    with cluster.reserve(1, cpus=2) as reservation:
        child = start(reservation.launchers[0], GIVEN="yes")
        facts = ask(child, "describe", ["OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "GIVEN"])
        assert facts["env"] == {"OMP_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": "", "GIVEN": "yes"}
        assert (facts["peer_hosts"], facts["ray"]) == ([], False)
        sent = [random.Random(size).randbytes(size) for size in (0, 30 << 20, *range(300), 200_000, 1)]
        ipc.spawn("test", lambda: [tell(child, "echo", message) for message in sent])
        assert all(ipc.read(child.sock)[0] == message for message in sent)
        tell(child, "fail", "why")
        assert child.wait() == 1
        assert "the last words" in capsys.readouterr().err
        assert ipc.read(child.sock)[0] == "why"
        assert child.sock.recv(1) == b""

        child = start(reservation.launchers[0])
        pid = ask(child, "hang")
        child.sock.settimeout(1)
        with pytest.raises(TimeoutError):
            for _ in range(40):
                child.sock.sendall(bytes(1 << 20))
        child.kill()
        assert child.wait() == -signal.SIGKILL
        assert not psutil.pid_exists(pid)


def test_a_group_spans_nodes_and_its_first_child_starts_the_rest(nodes, cluster, capsys):
    with cluster.reserve(3, gpus=1) as reservation:
        assert reservation.wait(30)
        first = start(reservation.launchers[0])
        tell(first, "start")
        question = ["describe", ["CUDA_VISIBLE_DEVICES"]]
        facts = [ask(first, *question), *(ask(first, "pass", [index, question]) for index in (0, 1))]
        child_nodes = [nodes.node_of(fact["pid"]) for fact in facts]
        assert [node.id for node in child_nodes] == [launcher.allocation.node for launcher in reservation.launchers]
        assert len(set(child_nodes)) == 2
        assert (
            [fact["host"] for fact in facts]
            == [facts[0]["host"], *facts[0]["peer_hosts"]]
            == [h.host for h in child_nodes]
        )
        gpus = [fact["env"]["CUDA_VISIBLE_DEVICES"] for fact in facts]
        assert set(gpus) == {"0", "1"} and len(set(zip(child_nodes, gpus, strict=True))) == 3
        ask(first, "pass", [0, ["say", "from a second rank"]])
        tell(first, "kill", 0)
        assert ask(first, "wait", 0) == -signal.SIGKILL
        stuck = ask(first, "pass", [1, ["hang", None]])
        first.sock.close()
        assert first.wait() == 0
        assert ends(stuck)
        assert "from a second rank" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limit")
def test_a_native_crash_of_a_second_rank_leaves_its_stack_in_the_owners_log(cluster, capsys):
    with cluster.reserve(2) as reservation:
        assert reservation.wait(30)
        first = start(reservation.launchers[0])
        tell(first, "start")
        rank = psutil.Process(ask(first, "pass", [0, ["hang", None]]))
        rank.rlimit(psutil.RLIMIT_CORE, (0, 0))
        rank.send_signal(signal.SIGSEGV)
        assert ask(first, "wait", 0) == -signal.SIGSEGV
        first.sock.close()
        assert first.wait() == 0
    assert 'scripted_child.py", line' in capsys.readouterr().err.split("Fatal Python error: Segmentation fault")[1]


def test_a_child_that_cannot_start_says_why(cluster):
    with cluster.reserve(1) as reservation:
        child = reservation.launchers[0].start("scripted_child", "/no/such/python", {})
        assert child.wait() == 127
        assert "/no/such/python" in child.exit_reason
        assert child.sock.recv(1) == b""


def test_a_killed_actor_leaves_no_orphan(cluster):
    with cluster.reserve(1) as reservation:
        child = start(reservation.launchers[0])
        pid = ask(child, "hang")
        psutil.Process(pid).parent().kill()
        assert child.wait() == -signal.SIGKILL
        assert ends(pid)


def test_a_killed_owner_leaves_no_orphan_and_holds_no_resources(nodes, cluster):
    script = f"""
from impasto.runtime import ipc
from impasto.runtime.ray.connection import connect
child = connect({nodes.address!r}).reserve(2, cpus=2).launchers[0].start("scripted_child", None, {ENV!r})
ipc.write(child.sock, ["hang", None])
print(ipc.read(child.sock)[0], flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        pid = int(owner.stdout.readline())
        with cluster.reserve(4) as reservation:
            assert not reservation.wait(0.3)
            owner.kill()
            assert reservation.wait(30)
    assert ends(pid)


def test_a_wait_for_resources_is_cancelled_by_release(cluster):
    reservation = cluster.reserve(1, cpus=64)
    child = start(reservation.launchers[0])
    threading.Timer(0.3, reservation.release).start()
    assert not reservation.wait()
    assert child.wait() == -signal.SIGKILL


def test_a_lost_node_ends_its_child_and_a_new_node_takes_the_bundle(nodes, cluster):
    with cluster.reserve(2, cpus=2) as reservation, ThreadPoolExecutor() as pool:
        assert reservation.wait(30)
        launcher = next(launcher for launcher in reservation.launchers if launcher.allocation.node == nodes.nodes[1].id)
        child = start(launcher)
        ask(child, "echo")
        nodes.nodes[1].kill()
        assert pool.submit(child.wait).result(20) == -signal.SIGKILL
        assert child.sock.recv(1) == b""
        child = start(launcher)
        new = nodes.add_node(gpus=2)
        assert new.holds(ask(child, "describe")["pid"])
        assert (launcher.allocation.node, launcher.host) == (new.id, new.host)


def test_the_cluster_listens_only_on_loopback(nodes, cluster):
    processes = [psutil.Process(), *(process for node in nodes.nodes for process in node.processes())]
    listening = set()
    for process in processes:
        try:
            listening |= {found.laddr.ip for found in process.net_connections() if found.status == psutil.CONN_LISTEN}
        except psutil.NoSuchProcess:
            continue
    assert listening
    assert only_loopback() or listening <= {"127.0.0.1", "::ffff:127.0.0.1"}


@pytest.mark.parametrize("address", ["", "local", "head", "head:port", "head:99999", "a:1/b", "ray://127.0.0.1:10001"])
def test_a_wrong_address_is_refused(address):
    with pytest.raises(RequestError, match=r"ray_address: .*HOST:PORT"):
        connect(address)


def test_an_address_where_nothing_listens_or_another_cluster_is_refused(cluster):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(RequestError, match=f"nothing answers at {address}"):
            connect(address)
        ours.listen()
        with pytest.raises(RequestError, match="cannot join another"):
            connect(address)


def test_without_ray_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(RequestError, match="pip install 'ray>="):
        connect("auto")


def test_off_a_cluster_there_are_no_peer_launchers_and_no_heavy_imports():
    assert (peer_launchers(), own_host()) == (None, "127.0.0.1")
    script = "import sys, impasto.runtime.process, impasto.runtime.ray.connection; print(*sys.modules)"
    assert not {"ray", "torch"} & {*subprocess.check_output([sys.executable, "-c", script], text=True).split()}
