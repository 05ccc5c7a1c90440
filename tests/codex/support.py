import base64
import json
import signal
import socket
from contextlib import contextmanager

import anyio
import pytest

from harness_host.testing import say, shell
from harness_protocol import Manifest, Plugin, events
from processes import descendants, send_to_all

PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR4nGP4z8DwHwAFAAH/iZk9HQAAAABJRU5ErkJggg=="
)

# gpt-5.5 calls its tools directly. The other models call them from scripts.
_DEFAULT = ("extra", "asyncio", "gpt-5.5")
_RELEASES = [
    _DEFAULT,
    pytest.param(("0.125.0", "trio", "gpt-5.5"), marks=pytest.mark.natives),
    pytest.param(("newest", "asyncio", "gpt-5.5"), marks=pytest.mark.natives),
]
_SCRIPT_MODEL = ("extra", "trio", "gpt-6-sol")
_NEWEST_MODEL = pytest.param(("newest", "asyncio", "gpt-6.3-astra"), marks=pytest.mark.natives)
VARIANTS = [*_RELEASES, pytest.param(_SCRIPT_MODEL, marks=pytest.mark.repeat)]
"""What a test runs on, unless it has one of the marks below."""


def _on(*variants):
    return pytest.mark.parametrize("variant", variants, ids="-".join)


ON_ONE_RELEASE = _on(_DEFAULT)
ON_EACH_RELEASE = _on(*_RELEASES)
ON_SCRIPT_MODELS = _on(_SCRIPT_MODEL, _NEWEST_MODEL)
ON_THE_NEWEST_MODEL_TOO = _on(*VARIANTS, _NEWEST_MODEL)


async def events_of(runner, prompt="go", **options):
    async with runner.stream(prompt, **options) as turn:
        return [event async for event in turn]


def only(kind, seen):
    return [event for event in seen if isinstance(event, kind)]


def outcomes(seen):
    return [(event.name, event.status) for event in only(events.ToolFinished, seen)]


def is_subagent(request):
    return "x-openai-subagent" in request.headers


def answering(answer, asked=None):
    """An `approve` or `ask` that gives one answer, and keeps its requests in `asked`."""

    async def handler(request):
        if asked is not None:
            asked.append(request)
        return answer

    return handler


def hooking(name, hook):
    return Plugin("hooks", Manifest(), lambda api: api.register_hook(name, hook))


async def command_started(workspace):
    """Returns well before Codex announces the command, which takes it some 150 ms."""
    with anyio.fail_after(20):
        while not (workspace / "started").exists():
            await anyio.sleep(0.001)


def sleepers():
    return descendants(lambda argv: argv == ["sleep", "654"])


@contextmanager
def frozen():
    """Stops the host's only child for the length of the block, as a machine under load may."""
    (guardian,) = guardians()
    processes = guardian.children(recursive=True)
    send_to_all(processes, signal.SIGSTOP)
    try:
        yield processes
    finally:
        send_to_all(processes, signal.SIGCONT)


def guardians():
    """One for each running child of a host."""
    return descendants(lambda argv: any(part.endswith("_guardian.py") for part in argv))


async def until(condition):
    """For what only the operating system can tell."""
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.02)


def requests_in(record, method):
    """The params of each such request in a recording."""
    messages = [json.loads(row).get("message", {}) for row in record.read_text().splitlines()]
    return [message["params"] for message in messages if message.get("method") == method]


def conversation(request, *words):
    """Those messages of a model request that are among `words`, in order."""
    return [text for _, text in request.messages if text in words]


@contextmanager
def listening():
    """Serves on loopback, and gives a command that prints `connected` if it can reach that."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"(: </dev/tcp/127.0.0.1/{server.getsockname()[1]}) 2>/dev/null && echo connected"


async def output_of(runner, model, command, **options):
    """What the model is shown of a command that it runs in a turn of its own."""
    model.script(shell(f"({command}) 2>/dev/null; true"), say("done"))
    assert (await runner.run("go", **options)).text == "done"
    return model.requests[-1].tool_results[-1]
