"""Real PostgreSQL, PgBouncer and Temporal servers on loopback, each with a scratch folder."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import programs

PASSWORD = "made-up-db-password"
_BIN = programs.NATIVES / "cluster" / "bin"
_START_SECONDS = 90
# PostgreSQL and PgBouncer refuse to run as root. In a user namespace they are not root, and can
# still read all that we can.
_NOT_ROOT = ["unshare", "--user", "--map-user=65534", "--map-group=65534"] * (os.geteuid() == 0)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def program(name):
    assert (_BIN / name).exists(), f"{_BIN / name} is missing: run `make cluster`"
    return str(_BIN / name)


class Server:
    """Runs inside a `with` block. `stop` and `start` keep its port and its data."""

    stop_signal = signal.SIGTERM

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="harness-host-server.", dir="/var/tmp"))
        self.port, self.process = free_port(), None
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def prepare(self):
        pass

    def start(self):
        """Start the server, and wait until it serves. It stops if the calling thread dies."""
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "QUIT", *self.command()],
                env=self._env(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline = time.monotonic() + _START_SECONDS
        while not self.is_ready():
            assert self.process.poll() is None, f"the server exited:\n{self.log[-2000:]}"
            assert time.monotonic() < deadline, f"the server did not start:\n{self.log[-2000:]}"
            time.sleep(0.05)

    def stop(self, number=None):
        """Stop the server in good order, or else with that signal."""
        if self.process is not None:
            self.process.send_signal(number or self.stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
            self.process.kill()
            self.process.wait()

    def restart(self, number=None):
        self.stop(number)
        self.start()

    def is_ready(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 1):
            return True
        return False

    def _env(self):
        return {"HOME": str(self.folder), "PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"}

    def _run(self, *command, **options):
        return subprocess.run(command, env=self._env(), capture_output=True, **options)


class Postgres(Server):
    """PostgreSQL, whose user `postgres` needs the `PASSWORD`. `settings` are the server's."""

    stop_signal = signal.SIGINT  # SIGTERM would wait for its clients, and SIGQUIT is a crash.

    def __init__(self, **settings):
        # What is not flushed still survives a restart of the server, though not of the machine.
        self._settings = {"fsync": "off", "max_connections": 300, **settings}

    def url(self, database="postgres"):
        return f"postgresql://postgres:{PASSWORD}@{self.address}/{database}"

    def sql(self, statement, database="postgres"):
        """Run a statement, and return its rows, if it has any."""
        import psycopg

        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    @contextmanager
    def database(self):
        """The URL of a new database, which is dropped after the block."""
        self.sql(f"CREATE DATABASE {(name := f'test_{os.urandom(6).hex()}')}")
        try:
            yield self.url(name)
        finally:
            self.sql(f"DROP DATABASE {name} WITH (FORCE)")

    def prepare(self):
        (self.folder / "password").write_text(PASSWORD)
        options = ["-U", "postgres", "-A", "scram-sha-256", "-E", "UTF8", "--no-sync"]
        # As in most real databases, text does not sort by its bytes.
        options += ["--locale=C.UTF-8", "--locale-provider=icu", "--icu-locale=en-US"]
        options += ["--pwfile", self.folder / "password", "-D", self.folder / "data"]
        done = self._run(*_NOT_ROOT, program("initdb"), *options)
        assert done.returncode == 0, done.stderr.decode()

    def command(self):
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, **self._settings}
        options = [f"--{name}={value}" for name, value in settings.items()]
        return [*_NOT_ROOT, program("postgres"), "-D", self.folder / "data", "-k", "", *options]

    def is_ready(self):
        where = ["-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres"]
        return super().is_ready() and self._run(program("pg_isready"), *where).returncode == 0


class PgBouncer(Server):
    """PgBouncer in transaction mode, in front of the database at a URL. `url` leads through it."""

    stop_signal = signal.SIGQUIT

    def __init__(self, url, pool_size=5):
        self._behind, self._pool_size = urlsplit(url), pool_size

    @property
    def url(self):
        return f"postgresql://postgres:{PASSWORD}@{self.address}{self._behind.path}"

    def prepare(self):
        (self.folder / "users").write_text(f'"postgres" "{PASSWORD}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._behind.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {self.folder / 'users'}\n"
            f"pool_mode = transaction\ndefault_pool_size = {self._pool_size}\n"
        )

    def command(self):
        pgbouncer = shutil.which("pgbouncer", path="/usr/sbin:/usr/bin:/usr/local/bin")
        assert pgbouncer, "pgbouncer is missing: install your system's package of that name"
        return [*_NOT_ROOT, pgbouncer, self.folder / "pgbouncer.ini"]


class Temporal(Server):
    """Temporal's development server. `flags` are added to `temporal server start-dev`."""

    def __init__(self, *flags):
        self._flags = flags

    def cli(self, *arguments):
        """Run the `temporal` command on this server."""
        return self._run(program("temporal"), *arguments, "--address", self.address, text=True)

    def command(self):
        options = ["--headless", "--ip", "127.0.0.1", "--port", str(self.port)]
        options += ["--db-filename", self.folder / "temporal.db", "--log-level", "error"]
        options += ["--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=OFF"]
        return [program("temporal"), "server", "start-dev", *options, *self._flags]

    def is_ready(self):
        return super().is_ready() and self.cli("workflow", "count").returncode == 0
