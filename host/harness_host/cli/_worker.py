"""`harness-host worker`: runs submitted turns until it is told to stop."""

import math
import os
from contextlib import suppress
from typing import Any

import anyio
import click

from harness_host import DEFER, ApprovalRequest, Host, InputRequest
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
from harness_host.cli._turn_options import worker_options
from harness_host.plugins._registry import Handler
from harness_host.store._interface import SessionStore
from harness_protocol import open_tasks
from harness_protocol.errors import StorageError
from harness_protocol.hooks import EndEvent

_READY_LOOK_SECONDS = 0.005


@click.command(
    "worker",
    epilog=examples(
        "harness-host worker",
        "harness-host worker --tools shop.py --concurrency 4 --drain 120",
        "harness-host worker --access workspace-write --approve never --ask never",
    ),
)
@worker_options
@click.option(
    "--approve",
    type=click.Choice(["defer", "always", "never"]),
    default="defer",
    help="How to answer requests for approval. Default: defer, which leaves them to `requests`.",
)
@click.option(
    "--ask",
    type=click.Choice(["defer", "never"]),
    default="defer",
    help="Leave questions to `requests` (the default), or let turns go on with no answer.",
)
@click.option(
    "--concurrency",
    type=click.IntRange(min=1),
    default=16,
    metavar="N",
    help="The most turns to run at once. Default: 16.",
)
@click.option(
    "--drain",
    type=float,
    default=30,
    metavar="SECONDS",
    help="How long running turns get to finish after SIGTERM or Ctrl-C. Default: 30.",
)
@click.option("--json", "as_json", is_flag=True, help="Report on stdout, in lines of JSON.")
def command(
    approve: str,
    ask: str,
    tool_files: tuple[str, ...],
    credentials_file: str | None,
    concurrency: int,
    drain: float,
    as_json: bool,
    **options: Any,
) -> None:
    """Run the turns that `run --detach` or a program has submitted.

    A turn's own options outrank these flags. SIGTERM or Ctrl-C drains the worker, which then exits
    with 0. A second signal interrupts the turns that still run, and a third exits at once.
    """
    if not 0 <= drain < math.inf:
        raise click.BadParameter("Give a number of seconds from 0 up.", param_hint="'--drain'")
    news = _News(as_json)
    with divert_stdout():
        options |= load_code(tool_files, credentials_file)
        host = Host(
            config_path(),
            approve={"defer": news.defer, "always": _allow, "never": None}[approve],
            ask=news.defer if ask == "defer" else None,
            **options,
        )
        # A mistyped flag would otherwise fail each turn that relies on it. The config's own model
        # need not be usable, because every turn may name another.
        check_values(options)
        check_count(concurrency, "concurrency")
        host.config.agent(options["agent"])
        if options["model"] or options["runtime"]:
            host.select()
        # Not as a plugin, which the config's list of allowed plugins would turn off.
        host._registry.add_hook("agent_end", Handler("worker", news.turn_ended))
        with Interrupts(leaves_at=3) as interrupts:
            anyio.run(_work, host, news, interrupts, concurrency, drain)
    news.tell("stopped", "The worker has stopped.")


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


async def _work(
    host: Host, news: _News, interrupts: Interrupts, concurrency: int, drain: float
) -> None:
    async def announce() -> None:
        await is_working.wait()
        while not await _is_ready(store):
            await anyio.sleep(_READY_LOOK_SECONDS)
        news.tell(
            "ready",
            f"The worker is ready, as process {os.getpid()}, for the turns in {store.location}.",
            pid=os.getpid(),
        )

    async def stop() -> None:
        await interrupts.wait()
        tasks.spawn(host.aclose, drain)
        news.tell(
            "draining",
            f"Draining: running turns have {drain:g} s to finish. A second signal interrupts them.",
            seconds=drain,
        )
        await interrupts.wait_another()
        await host.aclose()

    async with host, open_tasks() as tasks:
        store, is_working = host._open_store(), anyio.Event()
        tasks.spawn(announce)
        tasks.spawn(stop)
        await host._work(concurrency, {}, is_working.set)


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
