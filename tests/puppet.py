"""An in-process harness whose turns the test writes itself."""

import json
import os

import anyio

from harness_host import Host, Manifest, Plugin
from harness_protocol import (
    ACCESS_LEVELS,
    AttemptResult,
    Binding,
    Contract,
    Harness,
    Support,
    events,
)

STORE_VARIABLE = "PUPPET_STORE"  # `each_store` sets it.
LEASE_SECONDS, CHILD_LEASE_SECONDS = 30, 300

ABLE = Contract(
    history="harness",
    access=ACCESS_LEVELS,
    host_tools=True,
    native_tool_hooks=True,
    steering=True,
    images=True,
    compaction="events",
)


async def echo(attempt, host):
    host.emit(events.Message("m", f"re: {attempt.prompt}"))


class Puppet(Harness):
    """Claims the provider of its own name. It binds a thread, then calls `play(attempt, host)`."""

    version = "1.0"

    def __init__(self, play=echo, *, id="puppet", contract=ABLE):
        self.id, self.play, self.contract = id, play, contract
        self.attempts, self.steers, self.resets = [], [], []
        self.steered = None

    def supports(self, route, *, pinned):
        return Support(pinned or route.provider == self.id)

    async def run(self, attempt, host):
        self.attempts.append(attempt)
        self.steered = anyio.Event()
        if self.contract.history == "harness":
            await host.bind(attempt.binding or Binding(f"thread of {attempt.id}"))
        return await self.play(attempt, host) or AttemptResult(replay_safe=True)

    def binds_again(self, binding):
        return True

    async def steer(self, attempt_id, text):
        self.steers.append(text)
        self.steered.set()
        return True

    async def compact(self, attempt, host):
        host.emit(events.Compaction("started"))
        host.emit(events.Compaction("finished", "the gist"))
        return AttemptResult()

    async def reset(self, session, binding):
        self.resets.append((session, binding))


class Hold:
    """A play that stays busy on the prompt "hold" until it is released, and else echoes."""

    def __init__(self):
        self.reached, self.release = anyio.Event(), anyio.Event()

    async def __call__(self, attempt, host):
        if attempt.prompt == "hold":
            self.reached.set()
            await self.release.wait()
        await echo(attempt, host)


def emitting(*emitted, result=None):
    async def play(attempt, host):
        for event in emitted:
            host.emit(event)
        if isinstance(result, Exception):
            raise result
        return result

    return play


def plugin(register, id="mine", **manifest):
    return Plugin(id, Manifest(**manifest), register)


def host_of(*puppets, config=None, defaults=None, plugins=(), **options):
    """A Host whose default model runs on the first puppet."""

    def register(api):
        for puppet in puppets:
            api.register_harness(puppet)

    agents = {"defaults": {"model": f"{puppets[0].id}/m1", **(defaults or {})}}
    return Host(
        {"agents": agents, **_store_config(), **(config or {})},
        plugins=[plugin(register, "puppets"), *plugins],
        **options,
    )


def _store_config():
    if (chosen := json.loads(os.environ.get(STORE_VARIABLE, "null"))) is None:
        return {}
    seconds = LEASE_SECONDS if chosen["pid"] == os.getpid() else CHILD_LEASE_SECONDS
    return {"store": {"url": chosen["url"], "leaseSeconds": seconds}}


async def events_of(stream):
    """Every event of a turn, whether or not it fails."""
    seen = []
    async with stream as turn:
        async for event in turn:
            seen.append(event)
            if isinstance(event, events.TurnEnded):
                break
    return seen


def of_type(seen, kind):
    return [event for event in seen if isinstance(event, kind)]
