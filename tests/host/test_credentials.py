"""A key for each turn, from the caller's `credentials` function."""

import anyio
import pytest
from msgspec.structs import replace

from durable.support import on_disk, worker
from harness_host import errors, events
from harness_protocol import Secrets
from puppet import ABLE, Hold, Puppet, emitting, host_of

pytestmark = pytest.mark.anyio

KEYED = replace(ABLE, credentials=True, env=True)


def provider(key):
    return {"models": {"providers": {"puppet": {"apiKey": key}}}}


async def by_session(turn):
    return None if turn.session == "ours" else f" sk-key-of-{turn.session}\n"


async def test_each_turn_gets_its_own_key_and_none_means_the_configs():
    puppet = Puppet(contract=KEYED)
    async with host_of(puppet, config=provider("sk-the-config"), credentials=by_session) as host:
        for key in ("acme", "ours", "zeta"):
            await host.session(key).run("hi")
    assert [(each.route.api_key, each.credentials) for each in puppet.attempts] == [
        ("sk-key-of-acme", True),
        ("sk-the-config", False),
        ("sk-key-of-zeta", True),
    ]


async def test_a_turn_with_its_own_key_does_not_need_the_configs():
    puppet = Puppet(contract=KEYED)
    async with host_of(puppet, config=provider("${UNSET}"), credentials=by_session) as host:
        await host.session("acme").run("hi")
        with pytest.raises(errors.ConfigError, match="UNSET"):
            await host.session("ours").run("hi")


def broken(turn):
    raise KeyError("no such tenant")


@pytest.mark.parametrize(
    ("credentials", "cause"),
    [
        (broken, "KeyError: 'no such tenant'"),
        (lambda turn: " ", "an empty key"),
        (lambda turn: False, "type bool"),
        (lambda turn: b"sk-as-bytes", "type bytes"),
        (lambda turn: "sk-one\r\nX-Other: two", "one line of ASCII"),
    ],
)
async def test_a_mistake_never_falls_back_on_the_configs_key(credentials, cause):
    puppet = Puppet(contract=KEYED)
    async with host_of(puppet, config=provider("sk-the-config")) as host:
        with pytest.raises(errors.AuthError, match=cause) as raised:
            await host.run("hi", credentials=credentials)
    assert (puppet.attempts, raised.value.result.replay_safe) == ([], True)
    assert "sk-" not in raised.value.message


async def test_the_turns_time_limit_covers_the_function():
    async with host_of(Puppet(contract=KEYED)) as host:
        with pytest.raises(errors.TurnTimeoutError):
            await host.run("hi", credentials=lambda turn: anyio.sleep_forever(), timeout=0.05)


async def test_a_harness_that_has_only_its_own_login_is_refused():
    async with host_of(puppet := Puppet(), credentials=by_session) as host:
        with pytest.raises(errors.SelectionError, match="credentials"):
            await host.session("acme").run("hi")
    assert not puppet.attempts


async def test_neither_the_key_nor_a_secret_variable_is_stored_or_quoted(home):
    said = events.Message("m", "I know sk-key-of-acme and ghp-of-acme")
    play = emitting(said, result=errors.AuthError("bad key sk-key-of-acme"))
    async with worker(Puppet(play, contract=KEYED), credentials=by_session) as host:
        with pytest.raises(errors.AuthError, match=r"bad key \[redacted\]"):
            await host.session("acme").run("hi", env={"GITHUB_TOKEN": "ghp-of-acme"})
        turn = await host.session("acme").submit("hi")
        with pytest.raises(errors.AuthError, match=r"bad key \[redacted\]"):
            await turn.wait()
    assert b"sk-key-of-acme" not in on_disk(home)
    assert b"I know [redacted] and [redacted]" in on_disk(home)


def test_a_host_remembers_only_the_latest_tenants_keys():
    host = Secrets()
    first = Secrets(host)
    first.add("sk-tenant-first", of_tenant=True)
    for n in range(2000):
        Secrets(host).add(f"sk-tenant-{n:04}", of_tenant=True)
        host.add(f"sk-tenant-{n:04}")  # As an adapter does.
    text = "sk-tenant-first sk-tenant-0000 sk-tenant-1999"
    assert host.redact(text) == "sk-tenant-first sk-tenant-0000 [redacted]"
    assert first.redact(text) == "[redacted] sk-tenant-0000 sk-tenant-1999"


@pytest.mark.parametrize(
    ("other", "keys"),
    [
        (lambda turn: "sk-of-ann", ["sk-of-ann"]),
        (lambda turn: "sk-of-bob", ["sk-of-ann", "sk-of-bob"]),
        (None, ["sk-of-ann", "sk-the-config"]),
    ],
    ids=["same", "other", "none"],
)
async def test_a_message_joins_only_a_turn_that_has_its_key(other, keys):
    puppet = Puppet(hold := Hold(), contract=KEYED)
    async with host_of(puppet, config=provider("sk-the-config")) as host:
        session = host.session("group")
        await session.start("hold", credentials=lambda turn: "sk-of-ann")
        await hold.reached.wait()
        second = await session.start("more", if_busy="steer", credentials=other)
        hold.release.set()
        assert (await second.wait()).steered == (len(keys) == 1)
    assert [attempt.route.api_key for attempt in puppet.attempts] == keys
