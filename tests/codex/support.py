from contextlib import suppress

import anyio
import psutil

from harness_protocol import Manifest, Plugin


async def events_of(runner, prompt="go", **options):
    async with runner.stream(prompt, **options) as turn:
        return [event async for event in turn]


def only(kind, seen):
    return [event for event in seen if isinstance(event, kind)]


def answering(answer, asked=None):
    """An `approve` or `ask` that gives one answer, and keeps its requests in `asked`."""

    async def handler(request):
        if asked is not None:
            asked.append(request)
        return answer

    return handler


def hooking(name, hook):
    return Plugin("hooks", Manifest(), lambda api: api.register_hook(name, hook))


def descendants(matches):
    """Those living processes under this one whose command line `matches`."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE and matches(process.cmdline()):
                found.append(process)
    return found


def sleepers():
    return descendants(lambda argv: argv == ["sleep", "654"])


def guardians():
    """One for each running child of a host."""
    return descendants(lambda argv: any(part.endswith("_guardian.py") for part in argv))


async def until(condition):
    """For what only the operating system can tell."""
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.02)


def conversation(request, *words):
    """Those messages of a model request that are among `words`, in order."""
    return [text for _, text in request.messages if text in words]
