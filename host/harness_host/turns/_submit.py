"""Storing a turn for a worker to run."""

import math
import os
import time
from collections.abc import Callable

from msgspec.structs import replace

from harness_host._background import Background
from harness_host._handlers import Handlers
from harness_host._spec import TurnSettings, TurnSpec, check_folders_if_here, resolve
from harness_host.config import Config
from harness_host.config._agents import Paths
from harness_host.selection._selector import Selector
from harness_host.store._interface import SessionStore
from harness_host.store._turn_records import (
    Changes,
    DuplicateTurnError,
    Ending,
    Entries,
    NewTurn,
)
from harness_host.telemetry._tracing import trace_submit
from harness_host.turns._identity import identified, new_id, terms_of
from harness_host.turns._masking import masked
from harness_host.turns._saved import Submission, encode_spec
from harness_host.turns._tracker import Tracker
from harness_protocol import Entry, Secrets, TurnResult
from harness_protocol.errors import StorageError
from harness_protocol.events import TurnEnded, TurnStarted


async def submit(
    spec: TurnSpec,
    handlers: Handlers,
    *,
    config: Config,
    selector: Selector,
    store: SessionStore,
    tracker: Tracker,
    background: Background,
    secrets: Secrets,
    on_checked: Callable[[str], None] = lambda id: None,
) -> tuple[str, TurnSettings]:
    """Check a turn and store it. Returns its id, or that of an earlier one with the same key.

    `on_checked` is told the new turn's id just before that is stored.
    """
    assert spec.session is not None
    settings = await check_submitted(spec, handlers, config, selector, store)
    stored = _as_data(spec, settings, secrets)
    turn = NewTurn(
        id=new_id(),
        session=spec.session,
        is_submitted=True,
        terms=terms_of(spec, handlers),
        alone=spec.if_busy == "reject",
    )
    turn = identified(turn, settings)
    message = Entry("user", spec.prompt, settings.media)
    entries = {0: masked(message, secrets)} if spec.kind == "prompt" else {}
    with trace_submit(spec.session) as headers:
        options = encode_spec(stored, Submission(submitted_at=time.time(), trace=headers))
        if spec.if_busy == "reject":
            await tracker.end_abandoned(spec.session)
        may_steer = spec.if_busy == "steer" and not settings.media
        on_checked(turn.id)
        id = await _store_once(turn, entries, options, may_steer, store, tracker, background)
    return id, settings


async def check_submitted(
    spec: TurnSpec, handlers: Handlers, config: Config, selector: Selector, store: SessionStore
) -> TurnSettings:
    """Raise whatever `submit` would for this turn's message and options. Nothing is stored."""
    # With no workspace given, the worker's counts, and that need not exist here.
    here = spec if spec.workspace is not None else replace(spec, workspace=os.sep)
    if spec.access is None:  # The worker's counts, and may allow what ours would not.
        here = replace(here, access="full")
    # If machines share the store, the folders need to exist only on the worker's.
    settings = await resolve(config, here, handlers, check_folders=config.store.url is None)
    if config.store.url is None:
        await check_folders_if_here(settings, config, selector, store)
    return settings


async def _store_once(
    turn: NewTurn,
    entries: Entries,
    options: bytes,
    may_steer: bool,
    store: SessionStore,
    tracker: Tracker,
    background: Background,
) -> str:
    running = await tracker.current(turn.session) if may_steer else None

    async def write() -> None:
        try:
            if running and running.terms == turn.terms:
                await _steer_or_submit(running.id, turn, entries, options, store, tracker)
            else:
                await store.turns.submit(turn, None, entries, options)
        except (StorageError, RuntimeError):
            tracker.disown(turn.first_claim)
            raise

    while True:
        try:
            await background.run(write)
            return turn.id
        except DuplicateTurnError as earlier:
            # If that submit is still under way, it may yet fail, and so give up its key.
            await tracker.wait(earlier.id, lambda stored: not stored.is_new)
        try:
            await store.turns.check_duplicate(turn)
        except DuplicateTurnError as earlier:
            return earlier.id


def _as_data(spec: TurnSpec, settings: TurnSettings, secrets: Secrets) -> TurnSpec:
    """The spec as a worker needs it. The message is in the transcript."""
    timeout = 0 if spec.timeout == math.inf else spec.timeout  # JSON has no infinity.
    written = Paths(
        workspace=spec.workspace and settings.written.workspace,
        writable=settings.written.writable if spec.writable else (),
        skills=settings.written.skills if spec.skills else (),
    )
    return replace(
        spec,
        prompt="",
        images=(),
        files=("",) * len(settings.files),  # They are the last of the message's media.
        writable=spec.writable and settings.features.writable,
        skills=spec.skills and settings.features.skills,
        workspace=spec.workspace and settings.workspace,
        written=written if settings.launched else None,
        instructions=spec.instructions and secrets.redact(spec.instructions),
        timeout=timeout if timeout is None else float(timeout),
        output_schema=settings.output.schema if settings.output else None,
        if_busy=None,
        idempotency_key=None,
    )


async def _steer_or_submit(
    running: str,
    turn: NewTurn,
    entries: Entries,
    options: bytes,
    store: SessionStore,
    tracker: Tracker,
) -> None:
    # The turn is stored first, so that a second call with its key cannot steer again.
    claim = await store.turns.add(turn, {})
    if await tracker.steer(running, entries[0].text):
        result = TurnResult(status="completed", steered=True, replay_safe=False)
        changes = Changes(events=[TurnStarted(turn.id, turn.session), TurnEnded(result)])
        await store.turns.end(claim, changes, Ending(result=result, heard=False))
    else:
        await store.turns.submit(turn, claim, entries, options)
