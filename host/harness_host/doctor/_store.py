"""The checks of the store, and of the machines that share it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from harness_host.config import StoreSettings
from harness_host.doctor._finding import Finding
from harness_host.doctor._turns import check_turns
from harness_host.doctor._wording import counted, named
from harness_host.store import Erasure
from harness_host.store._interface import SessionStore
from harness_host.store._sqlite._retired import read_mark
from harness_protocol.errors import HostError

if TYPE_CHECKING:
    from harness_host.store._postgres._admin import Survey

_RETRY = "run `harness-host sessions list`, which tries again"
_RESET_AGAIN = "erasing now could harm the new conversation, so reset or delete the session again"


async def check_store(
    store: SessionStore, settings: StoreSettings, state_dir: Path
) -> list[Finding]:
    where = store.location
    old_store = list(_check_old_store(state_dir)) if settings.url else []
    try:
        await store.check_writable()
        if settings.url is None:
            count = counted(len(await store.sessions()), "session")
            findings = [Finding("store", where, "ok", f"writable, with {count}")]
        else:
            from harness_host.store._postgres._admin import survey

            findings = [*_report(await survey(settings.url, settings.lease_seconds), store)]
        left, turns = await store.leftovers(elsewhere=True), await check_turns(store)
    except HostError as error:
        problem = error.message.removeprefix(f"cannot use {where}: ")
        return [Finding("store", where, "error", problem), *old_store]
    if left.deleted:
        problem = (
            f"the text of {counted(len(left.deleted), 'session')} is deleted but not erased yet"
        )
        remedy = (
            _RETRY
            if settings.url
            else f"close any other program that reads the database, and {_RETRY}"
        )
        findings.append(Finding("store", where, "warning", f"{problem}; {remedy}"))
    pending = (*map(_pending, left.erasures), *_pending_elsewhere(left.elsewhere))
    return [*findings, *old_store, *pending, *turns]


def _report(found: "Survey", store: SessionStore) -> Iterator[Finding]:
    facts = f"PostgreSQL {found.version}, format {found.format}; this is node {store.node}"
    count = counted(found.sessions, "session")
    yield Finding("store", store.location, "ok", f"writable, with {count} ({facts})")
    if found.hears:
        yield Finding("store", "wake-ups", "ok", "LISTEN works")
    else:
        cause = "a pooler is in between" if found.is_pooled else "no notification arrived"
        effect = f"{cause}, so hosts poll for each other's changes"
        remedy = "for less delay, point store.url straight at PostgreSQL"
        yield Finding("store", "wake-ups", "note", f"{effect}; {remedy}")
    if nodes := Counter(found.workers):
        each = ", ".join(f"{count} on node {node}" for node, count in sorted(nodes.items()))
        yield Finding("store", "workers", "ok", each)
    else:
        yield Finding("store", "workers", "note", "none is alive; only submitted turns need one")


def _check_old_store(state_dir: Path) -> Iterator[Finding]:
    """A SQLite store that this state directory had before the config named PostgreSQL."""
    if not (path := state_dir / "sessions.db").exists():
        return
    if (mark := read_mark(state_dir)) is None:
        problem = "this SQLite store has not been copied, so its sessions are not in use"
        remedy = "run `harness-host store copy`, or remove it"
        yield Finding("store", str(path), "warning", f"{problem}; {remedy}")
    elif mark.skipped is None:
        problem = f"its copy to {mark.target} has not finished"
        yield Finding(
            "store", str(path), "warning", f"{problem}; run `harness-host store copy` again"
        )
    else:
        but = f", except for {counted(mark.skipped, 'session')}" if mark.skipped else ""
        fact = f"it was copied to {mark.target}{but}, and no delete reaches it now"
        remedy = "remove it and any sessions.db-wal once you no longer need them"
        yield Finding("store", str(path), "note", f"{fact}; {remedy}")


def _pending(erasure: Erasure) -> Finding:
    problem = f"{erasure.runtime} has not erased its earlier conversation yet"
    remedy = _RESET_AGAIN if erasure.postponed else f"with that runtime configured, {_RETRY}"
    return Finding("store", f"session {erasure.session}", "warning", f"{problem}; {remedy}")


def _pending_elsewhere(erasures: Sequence[Erasure]) -> Iterator[Finding]:
    """One finding for each node, since one that is down can have thousands."""
    sessions: dict[tuple[str, bool], dict[str, None]] = defaultdict(dict)
    for erasure in erasures:
        sessions[erasure.node or "", erasure.postponed][erasure.session] = None
    for (node, is_postponed), keys in sorted(sessions.items()):
        problem = f"it has yet to erase its files of {named('session', list(keys))}"
        remedy = (
            "start a host there, or if that machine is gone for good, "
            f"run `harness-host store forget {node}`"
        )
        message = f"{problem}; {_RESET_AGAIN if is_postponed else remedy}"
        yield Finding("store", f"node {node}", "warning", message)
