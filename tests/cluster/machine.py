"""A machine of the cluster, and the programs that run on it."""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import anyio
import psutil

from .link import Link

PATIENCE = 90
HARNESS_HOST = str(Path(sys.executable).with_name("harness-host"))
_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
_NAMESPACES = ("--net", "--mount", "--uts")


async def until(condition, seconds=PATIENCE):
    """Wait for what only a file or the operating system can tell, and return what was found."""
    with anyio.fail_after(seconds):
        while not (found := condition()):
            await anyio.sleep(0.05)
    return found


class Machine:
    """Has its own network, processes, host name and home, and cannot see another machine's home.

    Its network is loopback alone. `ports` has each server's name and port, which is the same port
    inside as outside. `home` and `state_dir` are also the same paths on both sides.
    """

    def __init__(self, home, ports, config, logs):
        self.name, self.home, self.state_dir = home.name, home, home / "state"
        self._started = []
        self._ports, self._logs = ports, logs
        self._links, self._init = {}, None
        home.mkdir(parents=True)
        (home / "config.json").write_text(json.dumps(config))

    def boot(self):
        """Switch it on. After `power_off`, its disk is as it was, and its links are whole."""
        assert self._init is None, f"{self.name} is on"
        self._close_links()
        script = [sys.executable, "-I", "-S", Path(__file__).with_name("init.py"), self.home]
        unshare = ["unshare", *_NAMESPACES, "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._lifeline, theirs = socket.socketpair()
        with theirs:
            self._unshare = subprocess.Popen(
                [*unshare, *script, *map(str, self._ports.values())],
                stdin=theirs,
                env={"PATH": _PATH},
                start_new_session=True,
            )
        said, descriptors, *_ = socket.recv_fds(self._lifeline, 2, len(self._ports))
        assert said, f"{self.name} did not boot: making namespaces needs root"
        (self._init,) = psutil.Process(self._unshare.pid).children()
        for (server, port), descriptor in zip(self._ports.items(), descriptors, strict=True):
            os.set_inheritable(descriptor, False)
            self._links[server] = Link(socket.socket(fileno=descriptor), port)

    def power_off(self):
        """Kill all its processes at once. No server hears of it, so their connections dangle."""
        if self._init is None:
            return
        self.cut(*self._links)
        self._lifeline.shutdown(socket.SHUT_RDWR)
        for process in self._started:
            process.wait()
        self._unshare.wait()
        self._lifeline.close()
        self._init = None

    def close(self):
        self.power_off()
        self._close_links()

    def cut(self, *servers):
        """Silently cut it off from these of `postgres`, `temporal` and `model`."""
        for server in servers:
            self._links[server].cut()

    def mend(self, *servers):
        """Mend its links to these servers, or to all."""
        for server in servers or self._links:
            self._links[server].mend()

    def freeze(self):
        """Stop all its processes, the guardians too, as when a virtual machine is paused."""
        stopped = set()
        while running := set(self.processes()) - stopped:
            _send(running, signal.SIGSTOP)
            stopped |= running

    def thaw(self):
        _send(self.processes(), signal.SIGCONT)

    def processes(self):
        """Those that live on it, but for its first."""
        if self._init is None:
            return []
        found = self._init.children(recursive=True)
        for process in self._started:
            if process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    found += [root := psutil.Process(process.pid), *root.children(recursive=True)]
        return found

    def popen(self, argv, env=None, **options):
        """`subprocess.Popen` on it. The environment is a bare one, with `env` added."""
        variables = {
            "PATH": _PATH,
            "LANG": "C.UTF-8",
            "HOME": self.home,
            "HARNESS_HOST_HOME": self.state_dir,
            "HARNESS_HOST_CONFIG": self.home / "config.json",
            **(env or {}),
        }
        enter = ["nsenter", f"--target={self._init.pid}", *_NAMESPACES, f"--wdns={self.home}"]

        def start():
            # `nsenter --pid` would fork, and our child would then not be the program itself.
            _send_children_to(self._init.pid)
            command = [*enter, *map(str, argv)]
            return subprocess.Popen(command, env=variables, start_new_session=True, **options)

        with ThreadPoolExecutor(1) as thread:
            self._started.append(process := thread.submit(start).result())
        return process

    def start(self, *argv, env=None, stdin=subprocess.DEVNULL):
        """Start a program on it. Its output goes to files, so it never waits for a reader."""
        log = self._logs / f"{self.name}-{len(self._started)}"
        out, err = Path(f"{log}.out"), Path(f"{log}.err")
        with out.open("wb") as stdout, err.open("wb") as stderr:
            process = self.popen(argv, env, stdin=stdin, stdout=stdout, stderr=stderr)
        return Program(process, out, err)

    async def start_worker(self, *flags, env=None):
        """Start `harness-host worker`, and wait until it is ready."""
        worker = self.start(HARNESS_HOST, "worker", "--json", *flags, env=env)
        await worker.wait_news("ready")
        return worker

    async def cli(self, *words):
        """Run a `harness-host` command that must succeed, and return what it prints as JSON."""
        program = self.start(HARNESS_HOST, *words, "--json")
        assert await program.wait() == 0, program.stderr
        return json.loads(program.stdout)

    def _close_links(self):
        while self._links:
            self._links.popitem()[1].close()


class Program:
    """A process on a machine, and the files that its output goes to."""

    def __init__(self, process, out, err):
        self.process, self._out, self._err = process, out, err

    @property
    def is_running(self):
        return self.process.poll() is None

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def news(self, kind, **facts):
        """The JSON lines of a type that it has printed so far, if they have these values."""
        lines = map(json.loads, self.stdout.split("\n")[:-1])
        return [line for line in lines if line.items() >= {"type": kind, **facts}.items()]

    async def wait_news(self, kind, **facts):
        await until(lambda: not self.is_running or self.news(kind, **facts))
        found = self.news(kind, **facts)
        assert found, f"it ended with no {kind}: {self.stderr}"
        return found[0]

    async def wait(self):
        """Its exit status."""
        await until(lambda: not self.is_running)
        return self.process.returncode

    def kill(self):
        """`kill -9`, of this process alone."""
        self.process.kill()

    def drain(self):
        self.process.terminate()

    def freeze(self):
        """Stop this process alone. Its children go on."""
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


def _send_children_to(pid):
    """Make this thread's children begin in the process namespace of `pid`."""
    with open(f"/proc/{pid}/ns/pid") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), "setns failed")


def _send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
