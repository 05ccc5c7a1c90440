"""The rig itself: the scenarios prove nothing if its machines are not apart."""

import socket
import subprocess
import sys

import psutil
import pytest

from cluster.machine import until
from cluster.rig import Cluster
from processes import is_running

pytestmark = [pytest.mark.cluster, pytest.mark.anyio]

SAY = """
import socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as connection:
    connection.sendall(b"hello")
"""


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        yield server


@pytest.fixture
def cluster(home, server):
    with socket.create_server(("127.0.0.1", 0)) as model:
        provider = {"baseUrl": f"http://127.0.0.1:{model.getsockname()[1]}"}
        config = {
            "store": {"url": f"postgresql://127.0.0.1:{server.getsockname()[1]}"},
            "models": {"providers": {"local": provider}},
        }
        with Cluster(home, config) as cluster:
            yield cluster


async def test_a_machine_has_its_own_name_home_and_network(cluster):
    ann, _ = cluster.machine("ann"), cluster.machine("bob")
    shell = ann.start("sh", "-c", "hostname; ls ~/..; touch ~/mine")
    assert (await shell.wait(), shell.stdout.split()) == (0, ["ann", "ann"])
    assert (ann.home / "mine").exists()
    with socket.create_server(("127.0.0.1", 0)) as unlinked:
        client = ann.start(sys.executable, "-c", SAY, unlinked.getsockname()[1])
        assert await client.wait() == 1
    assert "ConnectionRefusedError" in client.stderr


async def test_a_cut_link_gives_no_error_and_delivers_late(cluster, server):
    ann = cluster.machine("ann")
    ann.cut("postgres")
    assert await ann.start(sys.executable, "-c", SAY, server.getsockname()[1]).wait() == 0
    server.settimeout(0.3)
    with pytest.raises(TimeoutError):
        server.accept()
    ann.mend()
    server.settimeout(60)
    with server.accept()[0] as connection:
        assert connection.makefile().read() == "hello"


async def test_nothing_outlives_a_machine_even_if_it_is_frozen(cluster):
    ann = cluster.machine("ann")
    assert await ann.start("sh", "-c", "setsid sleep 654 &").wait() == 0
    ann.popen(["sleep", "654"], stdin=subprocess.DEVNULL)
    processes = ann.processes()
    assert len(processes) == 2
    ann.freeze()
    await until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in processes))
    ann.power_off()
    assert not any(map(is_running, processes))
    ann.boot()
    assert await ann.start("true").wait() == 0
