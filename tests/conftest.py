import gc
import os
import shutil
import signal
import sys
import tempfile
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import programs
import servers


def pytest_configure():
    # pytest and the SDKs hold so many objects that collecting garbage at the usual rate is slow.
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def shared_entry_points():
    """Each `Host` reads every package's metadata. Do that once for each value of `sys.path`."""
    scan = cache(lambda _: entry_points())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("harness_host.config._plugins.entry_points", lambda: scan(tuple(sys.path)))
        yield


@pytest.fixture(scope="session", autouse=True)
def ctrl_c():
    """A shell starts background jobs with SIGINT ignored, which our children would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=programs.LOOPS)
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def home(monkeypatch):
    """A scratch home and a bare environment, so that no test meets a real login or config."""
    # Codex drops features when its home is under the temp directory.
    path = Path(tempfile.mkdtemp(prefix="harness-host-test.", dir="/var/tmp"))
    for name in list(os.environ):
        if not name.startswith("PYTEST_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(path))
    monkeypatch.setenv("HARNESS_HOST_HOME", str(path / "state"))
    monkeypatch.setenv("PATH", programs.PATH)
    monkeypatch.setenv("LANG", "C.UTF-8")
    yield path
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def workspace(home):
    path = home / "workspace"
    path.mkdir()
    return path


@pytest.fixture(scope="session")
def postgres():
    """A PostgreSQL server that tests share. A test that stops one starts its own."""
    with servers.Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """The URL of a new, empty database."""
    with postgres.database() as url:
        yield url


@pytest.fixture(scope="session")
def temporal():
    """A Temporal server that tests share, each with a task queue of its own."""
    with servers.Temporal() as server:
        yield server


@pytest.fixture(params=programs.CODEX_RELEASES)
def codex_command(request):
    """The command line of each real Codex that we support."""
    return programs.codex(request.param)
