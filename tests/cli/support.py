"""Running the real executable, on pipes or on a terminal of its own."""

import json
import os
import pty
import select
import subprocess
import sys
import termios
import time
from contextlib import contextmanager
from pathlib import Path

from programs import HARNESS_HOST

PATIENCE = 60
# An OSC title, a C1 control sequence, a bidi override, a carriage return and rich markup.
HOSTILE = "a\x1b]0;owned\x07b\x9b2Jc\u202ed\re [blink]f[/blink] [/nope]"
SPELT_OUT = r"a\x1b]0;owned\x07b\x9b2Jc\u202ed"

# Opening a terminal makes it the controlling one only on Linux; `login_tty` does so anywhere.
_LOGIN = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"


def configure(config):
    """Write a config in the scratch home, over that of the `fake_codex` fixture."""
    path = Path.home() / "config.json5"
    path.write_text(json.dumps(config))
    return str(path)


def cli(*words, input=None, **options):
    if input is None:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(
        [HARNESS_HOST, *map(str, words)],
        input=input.encode() if isinstance(input, str) else input,
        capture_output=True,
        timeout=PATIENCE,
        **options,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr
    return done


def start(*words, stdin=subprocess.DEVNULL):
    pipe = subprocess.PIPE
    return subprocess.Popen([HARNESS_HOST, *words], stdin=stdin, stdout=pipe, stderr=pipe)


def parsed(*words, **options):
    """What a command that must succeed prints with `--json`."""
    done = cli(*words, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def detach(*words, **options):
    """Submit a turn, and return its id."""
    return parsed("run", "--detach", *words, **options)["id"]


@contextmanager
def running(*words):
    """A command on pipes, which is killed as the block ends."""
    with start(*words) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def worker(*flags):
    """A worker that is ready. `next_of` reads its further news."""
    with running("worker", "--json", *flags) as process:
        assert next_of(process, "ready")["pid"] == process.pid
        yield process


def next_of(process, kind):
    """Read a process's JSON lines up to the next of a type, and return that."""
    for line in process.stdout:
        if (record := json.loads(line))["type"] == kind:
            return record
    raise AssertionError(f"no {kind} came: {process.stderr.read().decode()}")


def line_with(text, process):
    """Read a process's stderr up to the next line that holds `text`, and return that."""
    for line in process.stderr:
        if text in line.decode():
            return line.decode()
    raise AssertionError(f"no line holds {text!r}")


def assert_inert(text):
    assert SPELT_OUT in text
    assert "[blink]f[/blink] [/nope]" in text
    assert not any(raw in text for raw in ("\x1b]0", "\x07", "\x9b", "\u202e", "d\re"))


class Terminal:
    """A command on a pty. `shell` is a line of sh in which `"$@"` is the command."""

    def __init__(self, *words, shell='exec "$@"', **env):
        self._master, self._slave = pty.openpty()
        termios.tcsetwinsize(self._slave, (40, 200))
        self._bytes, self._seen = b"", 0
        self.process = subprocess.Popen(
            [sys.executable, "-c", _LOGIN, "sh", "-c", shell, "sh", HARNESS_HOST, *map(str, words)],
            stdin=self._slave,
            env={**os.environ, "TERM": "xterm-256color", **env},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)

    @property
    def text(self):
        return self._bytes.decode(errors="replace")

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._slave)[3] & termios.ECHO)

    def expect(self, text):
        """Wait for `text`, after whatever was expected before."""
        self._read_until(lambda: text.encode() in self._bytes[self._seen :])
        self._seen = self._bytes.index(text.encode(), self._seen) + len(text.encode())

    def type(self, keys):
        os.write(self._master, keys.encode())

    def wait(self):
        self._read_until(lambda: self.process.poll() is not None)
        while self._read(0):
            pass
        assert "Traceback" not in self.text
        return self.process.returncode

    def _read_until(self, done):
        deadline = time.monotonic() + PATIENCE
        while not done():
            assert time.monotonic() < deadline, self.text
            self._read(0.05)

    def _read(self, seconds):
        if ready := select.select([self._master], [], [], seconds)[0]:
            self._bytes += os.read(self._master, 65536)
        return ready
