"""A reader's shell, into which a test pastes the manual's blocks."""

import os
import re
import shlex
import signal
import socket
import subprocess
from pathlib import Path
from typing import NamedTuple

import anyio
import psutil

import programs
from manual.unrun import runnable
from processes import is_running, send_to_all, wait_until
from servers import free_port

_ADDRESS = re.compile(r"\b(127\.0\.0\.1|localhost):8000\b")
_OUTSIDE = re.compile(r"\w+://(?!(?:127\.0\.0\.1|localhost)[:/])\S+")


def search_path():
    """The `PATH` of a reader who has installed the project, and what `install` was given."""
    folders = [Path.home() / "bin", Path(programs.HARNESS_HOST).parent, programs.PATH]
    return os.pathsep.join(map(str, folders))


def program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def alias(path, *command):
    """Make the file a program that runs the command, with any further arguments."""
    program(path, f'exec {shlex.join(map(str, command))} "$@"')


def install(name, *command):
    """Put the command on the reader's `PATH`, under the name that the manual uses."""
    alias(Path.home() / "bin" / name, *command)


def install_new_node():
    install("node", programs.installed(programs.NATIVES / "node" / "bin" / "node"))


def until(condition):
    return anyio.run(wait_until, condition)


class Printed(NamedTuple):
    out: str
    err: str


class Shell:
    """One bash, which keeps its variables and jobs from block to block. Any failure ends it.

    The manual's port 8000 becomes `port`, which is free.
    """

    def __init__(self, folder):
        self._folder, self._count, self.port = folder, 0, free_port()
        self._files = Path.home() / "shell"

    def __enter__(self):
        self._files.mkdir()
        self._bash = subprocess.Popen(
            ["bash", "-euo", "pipefail"],
            cwd=self._folder,
            env=os.environ | {"PATH": search_path(), "UVICORN_PORT": str(self.port)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        return self

    def __exit__(self, *_):
        # By their session, since the jobs of a bash that has failed are no longer its children.
        jobs = [each for each in psutil.process_iter() if _session_of(each) == self._bash.pid]
        with self._bash:
            send_to_all(jobs, signal.SIGKILL)
        until(lambda: not any(map(is_running, jobs)))

    def run(self, code, *, input=""):
        """Paste the code, and wait for its last line. Returns what it has printed by then."""
        assert not _OUTSIDE.search(code), "point the example at a server of the test's own"
        self._count += 1
        self._file("sh").write_text(_ADDRESS.sub(rf"\1:{self.port}", runnable(code)))
        self._file("in").write_text(input)
        files = [shlex.quote(str(self._file(kind))) for kind in ("sh", "in", "out", "err")]
        has_survived = self._ask("source {} <{} >{} 2>{}; echo".format(*files))
        assert has_survived, "\n".join([code, *self._printed()])
        return self._printed()

    def start(self, code, ready=None):
        """Paste code whose last line is a server. Wait until it prints `ready`, or else listens."""

        def is_ready():
            return ready in "".join(self._printed()) if ready else self._is_listening()

        self.run(re.sub(r"( &)?( +#.*)?\s*\Z", " &\n", code, count=1))
        job = psutil.Process(int(self._ask("echo $!")))
        until(lambda: is_ready() or not is_running(job))
        assert is_running(job), "\n".join([code, *self._printed()])
        return self._printed()

    def _is_listening(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0

    def _ask(self, line):
        print(line, file=self._bash.stdin, flush=True)
        return self._bash.stdout.readline()

    def _file(self, kind):
        return self._files / f"{self._count}.{kind}"

    def _printed(self):
        return Printed(self._file("out").read_text(), self._file("err").read_text())


def _session_of(process):
    try:
        return os.getsid(process.pid)
    except ProcessLookupError:
        return None
