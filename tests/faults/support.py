from contextlib import asynccontextmanager

import psutil
import pytest

from harness_host import Host, HostError, events
from puppet import of_type

# Short enough for a test to meet, long enough for a busy machine to answer in.
WATCHFUL = {"probeSeconds": 0.1, "requestTimeoutSeconds": 3}
# If the host waited for either of these, the test would time out.
PATIENT = {"probeSeconds": 600, "requestTimeoutSeconds": 600}


@asynccontextmanager
async def open_host(fake, harness=None, **options):
    with fake:
        async with Host(fake.config(harness=harness), **options) as host:
            yield host


async def failure(turn):
    with pytest.raises(HostError) as caught:
        await turn
    return caught.value


async def streamed(runner, prompt="hi", **options):
    """The events of a turn, whether or not it fails. The last holds its result."""
    seen = []
    try:
        async with runner.stream(prompt, **options) as turn:
            async for event in turn:
                seen.append(event)
    except HostError:
        assert seen[-1].result.status == "failed"
    assert [event.type for event in seen].count("turn_ended") == 1
    return seen


def text_of(seen):
    return "".join(event.text for event in of_type(seen, events.TextDelta))


def processes(fake):
    """The fake's latest process, and those that it started."""
    launch = fake.launches[-1]
    return [psutil.Process(pid) for pid in (launch.pid, *launch.children)]
