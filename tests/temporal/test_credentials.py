"""The servers' passwords and keys are masked, and their files are kept from agents."""

import pytest

from harness_host import Host, errors
from puppet import Puppet, host_of

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

URL = "postgresql://ann:open%20sesame@db.test/x?sslpassword=second+word&sslkey=/keys/my%20own.key"


def config(**temporal):
    """One-off turns use neither server."""
    return {"store": {"url": URL}, "engine": {"temporal": temporal}}


async def test_passwords_and_the_api_key_are_masked(monkeypatch):
    async def play(attempt, host):
        raise ValueError("open%20sesame, open sesame, second+word, from-the-env, made-up-api-key")

    monkeypatch.setenv("PGPASSWORD", "from-the-env")
    async with host_of(Puppet(play), config=config(apiKey="made-up-api-key")) as host:
        with pytest.raises(errors.HostError) as caught:
            await host.run("hello")
    assert ", ".join(["[redacted]"] * 5) in str(caught.value)


@pytest.mark.parametrize(
    ("url", "variable"),
    [
        ("postgres://ann:postgres@db.test/x", ""),
        ("postgresql://bookshop:bookshop@db.test/x", ""),
        ("postgresql://ann:password@db.test/x", ""),
        ("postgresql://ann@db.test/bookshop?password=bookshop", "postgres"),
    ],
)
async def test_a_password_that_is_a_plain_word_garbles_no_text(url, variable, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", variable)
    prompt = "Where in postgresql.conf is the bookshop's password?"
    assert Host({"store": {"url": url}})._secrets.redact(prompt) == prompt


async def test_files_with_passwords_and_keys_are_private(home, monkeypatch):
    class Noting(Puppet):
        async def open(self, context):
            private.update(map(str, context.private_files))

    monkeypatch.setenv("PGPASSFILE", "/keys/passwords")
    private, tls = set(), {"certFile": "/keys/client.pem", "keyFile": "/keys/client.key"}
    async with host_of(Noting(), config=config(tls=tls)) as host:
        await host.run("hello")
    defaults = (".pgpass", ".pg_service.conf", ".postgresql/postgresql.key")
    given = {"/keys/passwords", "/keys/client.key", "/keys/my own.key"}
    assert private == given | {str(home / name) for name in defaults}
