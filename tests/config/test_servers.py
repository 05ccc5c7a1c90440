"""The config's keys for PostgreSQL and Temporal."""

import json
import subprocess
import sys

import pytest

from harness_host import Host
from harness_host.config import load_config
from harness_protocol.errors import ConfigError

URL = "postgresql://ann:made-up-password@db/sessions"


def temporal(**settings):
    return {"store": {"url": URL}, "engine": {"temporal": settings}}


def test_values_come_from_variables_and_certificates_from_beside_the_file(home, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", f"{URL}\n")
    monkeypatch.setenv("TEMPORAL_KEY", "made-up-key\n")
    written = temporal(apiKey="${TEMPORAL_KEY}", tls={"caFile": "ca.pem"})
    (home / "config.json").write_text(json.dumps({**written, "store": {"url": "${DATABASE_URL}"}}))
    config = load_config(home / "config.json")
    assert (config.store.url, config.temporal.api_key) == (URL, "made-up-key")
    assert config.temporal.tls.ca_file == str(home / "ca.pem")
    assert "made-up" not in repr((config.store, config.temporal))


@pytest.mark.parametrize(
    ("written", "problem"),
    [
        ({"store": {"url": "${DATABASE_URL}"}}, r"store\.url.*DATABASE_URL"),
        ({"store": {"url": " "}}, r"store\.url.*empty"),
        ({"store": {"url": URL.replace("postgresql", "mysql")}}, r"store\.url.*postgresql://"),
        ({"store": URL}, "store"),
        ({"store": {"url": [URL]}}, r"store\.url"),
        ({"store": {"dsn": URL}}, r"store\.dsn"),
        ({"stores": {"url": URL}}, "did you mean 'store'"),
        ({"database": {"url": URL}}, "database.*move it to store"),
        ({"agents": {"defaults": {"store": {"url": URL}}}}, "move it to store, at the top level"),
        ({"store": {"url": URL, "leaseSeconds": 0}}, "leaseSeconds"),
        ({"store": {"url": URL, "leaseSeconds": 10_000}}, "leaseSeconds.*at most 3600"),
        ({"engine": {"temporal": {}}}, r"engine\.temporal.*store\.url"),
        ({"temporal": {}}, r"move it to engine\.temporal"),
        ({"engine": {"celery": {}}}, r"engine\.celery"),
        (temporal(task_queue="q"), "did you mean 'taskQueue'"),
        (temporal(namespace=""), "namespace.*empty"),
        (temporal(apiKey="made-up-password\nsecond line"), "apiKey.*one line"),
        (temporal(address="https://ann:made-up-password@temporal"), "HOST:PORT"),
        (temporal(address="temporal"), "HOST:PORT"),
        (temporal(address="temporal:port"), "HOST:PORT"),
        (temporal(tls={"certFile": "me.pem"}), "both certFile and keyFile"),
    ],
)
def test_a_mistake_never_means_sqlite_and_is_named_without_the_password(written, problem):
    with pytest.raises(ConfigError, match=problem) as raised:
        load_config(written)
    assert "made-up-password" not in str(raised.value)


@pytest.mark.anyio
async def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ConfigError, match="postgres extra"):
        async with Host({"store": {"url": URL}}):
            pass


def test_the_default_imports_nothing_of_the_servers(fake_codex):
    program = """
import sys, anyio, harness_host

async def main():
    async with harness_host.Host() as host, anyio.create_task_group() as group:
        group.start_soon(host.work)
        await (await host.session("a").submit("hi")).wait()
        group.cancel_scope.cancel()

anyio.run(main)
print([name for name in sys.modules if any(w in name for w in ("psycopg", "postgres", "temporal"))])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
