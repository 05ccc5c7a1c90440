"""A far side for launchers, whose processes are out of reach of the host's guardian."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

import programs
from processes import is_running, send_to_all, wait_until

HERE = Path(__file__).parent
FAR_PATH = os.pathsep.join([os.path.dirname(programs.HARNESS_HOST), programs.PATH])
HARNESS = {"kind": "stdio", "command": [sys.executable, str(HERE / "teller.py")]}


class Far:
    """Another machine, as a home of its own and a link that can be cut or slowed, as ssh's can.

    `dials` has each launcher's words and variables. `heard` and `said` are the link's bytes.
    """

    def __init__(self, home):
        self.home, self.workspace = home, home / "project"
        self.workspace.mkdir(parents=True)
        (home / "tmp").mkdir()
        self.env = {"HOME": str(home), "TMPDIR": str(home / "tmp"), "PATH": FAR_PATH}
        self.launcher = [sys.executable, "-S", str(HERE / "dial.py"), str(home / "link")]
        self.state_dir = home / ".local" / "state" / "harness-host"
        self.dials, self.adapters = [], []
        self.heard, self.said = bytearray(), bytearray()
        self.bytes_per_second = None
        self._open = {"to": threading.Event(), "from": threading.Event()}
        self.mend()

    def __enter__(self):
        self._listener = socket.create_server(self.launcher[-1], family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.switch_off()
        self.mend()
        send_to_all(self.processes(), 9)
        for adapter in self.adapters:
            adapter.wait()

    def switch_off(self):
        """Refuse new connections."""
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut(self, *directions):
        """Let nothing pass `to` or `from` the far side, by default both. Not even the end does."""
        for direction in directions or self._open:
            self._open[direction].clear()

    def mend(self):
        for gate in self._open.values():
            gate.set()

    def behind(self, config, runtime=None, /, **settings):
        """The config with a launcher for the runtime, by default that of the provider `local`."""
        return behind(self.launcher, config, runtime, **settings)

    def processes(self):
        found = []
        for adapter in self.adapters:
            with suppress(psutil.Error):
                if adapter.poll() is None:
                    found += [top := psutil.Process(adapter.pid), *top.children(recursive=True)]
        return found

    def _accept(self):
        with suppress(OSError):
            while True:
                link = self._listener.accept()[0].makefile("rwb", 0)
                self.dials.append(dial := json.loads(link.readline()))
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
                adapter = subprocess.Popen(dial["words"], cwd=self.home, env=self.env, **pipes)
                self.adapters.append(adapter)
                for flow in (
                    ("to", link, adapter.stdin, self.heard),
                    ("from", adapter.stdout, link, self.said),
                ):
                    threading.Thread(target=self._carry, args=flow, daemon=True).start()

    def _carry(self, direction, source, sink, log):
        with suppress(OSError, ValueError):
            while data := source.read(4096):
                self._open[direction].wait()
                log += data
                if self.bytes_per_second:
                    time.sleep(len(data) / self.bytes_per_second)
                while data:
                    data = data[sink.write(data) :]
        self._open[direction].wait()
        with suppress(OSError, AttributeError):
            sink._sock.shutdown(socket.SHUT_RDWR)
        sink.close()


def behind(launcher, config, runtime=None, /, **settings):
    runtime = runtime or config["models"]["providers"]["local"]["agentRuntime"]["id"]
    own = {**config["harnesses"].get(runtime, {}), "launcher": launcher, **settings}
    return config | {"harnesses": config["harnesses"] | {runtime: own}}


def teller_config(**agent):
    """Runtime `teller`, which answers with what it was given. It has no launcher yet."""
    return {
        "agents": {"defaults": {"model": "local/m1", **agent}},
        "models": {"providers": {"local": {"agentRuntime": {"id": "teller"}}}},
        "harnesses": {"teller": HARNESS},
    }


async def wait_ended(processes):
    await wait_until(lambda: not any(map(is_running, processes)))


def name_of(process):
    """None for a process that has ended since it was listed."""
    with suppress(psutil.NoSuchProcess):
        return process.name()


def make_repository(folder):
    folder.mkdir(exist_ok=True)
    subprocess.run(["git", "init", "-q", folder], check=True)
    return folder
