"""`harness-host worker`: runs submitted turns until it is told to stop."""

import math
import os
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from typing import Any, Protocol, TypeVar, cast

import anyio
import click

from harness_host import DEFER, ApprovalRequest, Host, InputRequest, Options
from harness_host._api.arguments import check_count
from harness_host._handlers import Defer
from harness_host._spec import check_values
from harness_host.cli._interrupts import Interrupts
from harness_host.cli._logs import log_news
from harness_host.cli._options import config_path, examples
from harness_host.cli._print import one_line, print_json
from harness_host.cli._python_files import load_code
from harness_host.cli._request_text import how_to_answer
from harness_host.cli._streams import divert_stdout, private_stdout
from harness_host.cli._turn_options import add_options, worker_options
from harness_host.plugins._registry import Handler
from harness_host.store._interface import SessionStore
from harness_protocol import open_tasks
from harness_protocol.errors import StorageError
from harness_protocol.hooks import EndEvent

_Function = TypeVar("_Function", bound=Callable[..., Any])

_READY_LOOK_SECONDS = 0.005
_FLAGS = [
    worker_options,
    click.option(
        "--approve",
        type=click.Choice(["defer", "always", "never"]),
        default="defer",
        help="How to answer requests for approval. Default: defer, which leaves them to"
        " `requests`.",
    ),
    click.option(
        "--ask",
        type=click.Choice(["defer", "never"]),
        default="defer",
        help="Leave questions to `requests` (the default), or let turns go on with no answer.",
    ),
    click.option(
        "--concurrency",
        type=click.IntRange(min=1),
        default=16,
        metavar="N",
        help="The most turns to run at once. Default: 16.",
    ),
    click.option(
        "--drain",
        type=float,
        default=30,
        metavar="SECONDS",
        help="How long running turns get to finish after SIGTERM or Ctrl-C. Default: 30.",
    ),
    click.option("--json", "as_json", is_flag=True, help="Report on stdout, in lines of JSON."),
]


class Front(Protocol):
    """A server that runs in the worker's process, on the same host."""

    url: str

    def serving(self, host: Host) -> AbstractAsyncContextManager[None]:
        """Serve during the block. The host has closed by its end."""

    def stop_listening(self) -> None: ...


def worker_flags(function: _Function) -> _Function:
    """Add the flags whose values `run_worker` takes."""
    return add_options(function, *_FLAGS)


@click.command(
    "worker",
    epilog=examples(
        "harness-host worker",
        "harness-host worker --tools shop.py --concurrency 4 --drain 120",
        "harness-host worker --access workspace-write --approve never --ask never",
    ),
)
@worker_flags
def command(**flags: Any) -> None:
    """Run the turns that `run --detach` or a program has submitted.

    A turn's own options outrank these flags. SIGTERM or Ctrl-C drains the worker, which then exits
    with 0. A second signal interrupts the turns that still run, and a third exits at once.
    """
    run_worker(**flags)


def run_worker(
    *,
    front: Front | None = None,
    takes_turns: bool = True,
    approve: str,
    ask: str,
    tool_files: tuple[str, ...],
    credentials_file: str | None,
    concurrency: int,
    drain: float,
    as_json: bool,
    record: str | None,
    **options: Any,
) -> None:
    """Run a worker, a `front` or both, until a signal comes or the worker fails."""
    if not 0 <= drain < math.inf:
        raise click.BadParameter("Give a number of seconds from 0 up.", param_hint="'--drain'")
    news = _News(as_json)
    with divert_stdout():
        options |= load_code(tool_files, credentials_file)
        # The other flags are the worker's alone. As options of the host, they would be stored with
        # each turn that the front submits, and outrank the flags of any worker that takes it.
        host = Host(config_path(), record=record, agent=options["agent"])
        # A mistyped flag would otherwise fail each turn that relies on it. The config's own model
        # need not be usable, because every turn may name another.
        check_values(options)
        check_count(concurrency, "concurrency")
        host.config.agent(options["agent"])
        if options["model"] or options["runtime"]:
            host.select(**options)
        options["approve"] = {"defer": news.defer, "always": _allow, "never": None}[approve]
        options["ask"] = news.defer if ask == "defer" else None
        # Not as a plugin, which the config's list of allowed plugins would turn off.
        host._registry.add_hook("agent_end", Handler("worker", news.turn_ended))
        work = partial(host._work, concurrency, cast(Options, options)) if takes_turns else None
        with Interrupts(leaves_at=3) as interrupts:
            anyio.run(_run, host, work, front, news, interrupts, drain)
    news.tell("stopped", f"The {'server' if front else 'worker'} has stopped.")


class _News:
    """Reports what the worker does: as log lines on stderr, or as JSON lines on stdout.

    It quotes no prompt, argument or answer, since a worker's output tends to be kept.
    """

    def __init__(self, as_json: bool) -> None:
        self._out = private_stdout() if as_json else None

    def tell(self, kind: str, message: str, **facts: object) -> None:
        if self._out is None:
            log_news(message)
            return
        with suppress(BrokenPipeError, StorageError):  # Losing our reader must not harm a turn.
            print_json({"type": kind, **facts}, self._out)

    def ready(self, location: str, url: str | None, *, has_worker: bool) -> None:
        pid = os.getpid()
        rest = f"as process {pid}, for the turns in {location}."
        if url is None:
            self.tell("ready", f"The worker is ready, {rest}", pid=pid)
            return
        message = f"Serving at {url} with {'a' if has_worker else 'no'} worker, {rest}"
        self.tell("ready", message, pid=pid, url=url, worker=has_worker)

    def draining(self, seconds: float | None) -> None:
        """`seconds` is None if this process runs no turns."""
        message = "Stopping."
        if seconds is not None:
            message = (
                f"Draining: running turns have {seconds:g} s to finish."
                " A second signal interrupts them."
            )
        self.tell("draining", message, seconds=seconds or 0.0)

    async def defer(self, request: ApprovalRequest | InputRequest) -> Defer:
        tool = request.tool if isinstance(request, ApprovalRequest) else None
        need = "an answer" if tool is None else f"approval of {one_line(tool)}"
        self.tell(
            "request",
            f"{_name(request.turn_id, request.session)} waits for {need}. Read it with"
            f" `harness-host requests list`, then use {how_to_answer(request)}.",
            id=request.id,
            turnId=request.turn_id,
            session=request.session,
            tool=tool,
        )
        return DEFER

    async def turn_ended(self, event: EndEvent) -> None:
        turn, result = event.turn, event.result
        cause = f": {one_line(result.error.message)}" if result.error else "."
        self.tell(
            "ended",
            f"{_name(turn.turn_id, turn.session)} ended as {result.status}{cause}",
            turnId=turn.turn_id,
            session=turn.session,
            status=result.status,
            error=result.error,
        )


async def _run(
    host: Host,
    work: Callable[[Callable[[], None]], Awaitable[None]] | None,
    front: Front | None,
    news: _News,
    interrupts: Interrupts,
    drain: float,
) -> None:
    async def announce() -> None:
        await is_working.wait()
        while work and not await _is_ready(store):
            await anyio.sleep(_READY_LOOK_SECONDS)
        news.ready(store.location, front.url if front else None, has_worker=work is not None)

    async def stop() -> None:
        await interrupts.wait()
        tasks.spawn(host.aclose, drain)
        if front:
            front.stop_listening()
        news.draining(drain if work else None)
        await interrupts.wait_another()
        await host.aclose()

    async with host, front.serving(host) if front else nullcontext(), open_tasks() as tasks:
        store, is_working = host._open_store(), anyio.Event()
        try:
            if not work:
                await store.check_writable()
                is_working.set()
            tasks.spawn(announce)
            tasks.spawn(stop)
            await (work(is_working.set) if work else host._closed.wait())
        finally:
            await host.aclose()  # This ends the front's streams.


async def _is_ready(store: SessionStore) -> bool:
    """Whether the store takes writes, and other machines can see that our node has a worker."""
    with suppress(StorageError):
        await store.check_writable()
        return store.node is None or store.node in await store.hosts.worker_nodes()
    return False


async def _allow(request: ApprovalRequest) -> bool:
    return True


def _name(turn_id: str, session: str | None) -> str:
    return f"Turn {turn_id} of session {one_line(session or '')}"
