"""Plays one act on a real host, and reports what its caller saw."""

import signal
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import anyio
import anyio.abc
import psutil

from benchmarks.real_soak import marks, records
from benchmarks.real_soak.plan import APPROVALS, INTERRUPTS, SIGNALS, Act
from benchmarks.real_soak.processes import Child, find_children
from benchmarks.real_soak.words import word
from harness_host import Host, HostError, Session, Turn, TurnResult, events
from harness_protocol import run_in_thread


async def read_transcript(session: Session) -> records.Transcript:
    entries = [
        records.StoredEntry(
            entry.turn_id,
            entry.turn_status,
            entry.role,
            f"{entry.call.arguments} {entry.text}" if entry.call else entry.text,
            entry.status,
            entry.archived,
        )
        for entry in await session.transcript(archived=True)
    ]
    return records.Transcript(session.key, entries)


class Player:
    """Plays one act. `use_tool` is the body of the host tools, for a call that names this act.

    A freeze runs in the task group `wave`, so that the session's next act may find it still on.
    """

    def __init__(
        self,
        act: Act,
        host: Host,
        setup: records.Setup,
        wave: anyio.abc.TaskGroup,
        report: Callable[[records.Record], None],
    ) -> None:
        self._act, self._setup, self._wave, self._report = act, setup, wave, report
        self._workspace = marks.workspace(Path(setup.folder), act.key)
        self._session = host.session(act.key, model=act.model, workspace=self._workspace)
        self._moments: dict[str, anyio.Event] = defaultdict(anyio.Event)
        self._caller = anyio.CancelScope()
        self._seen: list[events.AnyEvent] = []

    async def play(self) -> None:
        act, raised = self._act, None
        self._report(records.Began(act.id))
        try:
            if act.deletes:  # This is the last chance to see what was stored.
                self._report(await read_transcript(self._session))
            if act.is_turn:
                await self._run_turn()
            elif act.clears:
                await self._clear()
            else:
                await self._compact()
        except Exception:
            raised = traceback.format_exc()
        self._report(records.Done(act.id, raised))

    async def use_tool(self) -> str:
        for tick in range(marks.ticks(self._act)):
            await anyio.sleep(marks.TICK_SECONDS)
            marks.leave_mark(Path(self._setup.folder), self._act.id, tick + 1)
        if self._act.kind == "steer":
            self._moments["in tool"].set()
            await self._moments["steered"].wait()
        return str(word(self._act, "result"))

    async def _run_turn(self) -> None:
        act = self._act
        stream = self._session.stream(
            f"Please see to {word(act, 'prompt')}",
            access="workspace-write" if act.kind in APPROVALS else "full",
            approve=self._approve,
            timeout=act.delay if act.kind == "time out" else None,
        )
        # A signal at the start goes first, so that the turn is handed to the stricken child.
        if act.kind in SIGNALS and act.moment == "start" and (found := await self._children()):
            await self._wave.start(self._signal, found)
        async with anyio.create_task_group() as group:
            with self._caller:
                async with stream as turn:
                    self._report(records.Opened(act.id, turn.id))
                    self._moments["start"].set()
                    group.start_soon(self._disturb, turn)
                    await self._read(turn)
            result = turn.result  # This raises if the block was left before the turn's end.
            await self._read(turn)  # A cancelled caller has left some events unread.
            self._report(self._ending(result))
            for moment in ("end", "text", "tool", "in tool", "approval"):
                self._moments[moment].set()

    async def _read(self, turn: Turn) -> None:
        with suppress(HostError):
            async for event in turn:
                self._seen.append(event)
                if isinstance(event, events.TextDelta):
                    self._moments["text"].set()
                elif isinstance(event, events.ToolStarted):
                    self._moments["tool"].set()

    async def _disturb(self, turn: Turn) -> None:
        act = self._act
        await self._moments["in tool" if act.kind == "steer" else act.moment].wait()
        if act.kind == "freeze and interrupt":
            await self._signal_when_found()
        if act.delay:
            with anyio.move_on_after(act.delay):
                await self._moments["end"].wait()
        if act.kind in ("kill child", "freeze"):
            await self._signal_when_found()
        elif act.kind == "steer":
            await turn.steer(f"And also {word(act, 'steer')}")
            self._moments["steered"].set()
        elif act.kind in INTERRUPTS:
            self._report(records.Stopped(act.id))
            await turn.interrupt()
        elif act.kind == "cancel":
            self._report(records.Stopped(act.id))
            self._caller.cancel()
        elif act.clears:
            self._report(records.Stopped(act.id))
            await self._clear()

    async def _signal_when_found(self) -> None:
        while not (self._moments["signal"].is_set() or self._moments["end"].is_set()):
            if found := await self._children():
                await self._wave.start(self._signal, found)
            else:
                await anyio.sleep(0.2)

    async def _approve(self, request: object) -> bool:
        act = self._act
        self._report(records.Asked(act.id))
        self._moments["approval"].set()
        if act.kind == "interrupt approval":
            await anyio.sleep_forever()
        if act.kind not in ("approve", "approve slowly"):
            return False
        await anyio.sleep(act.seconds)
        self._report(records.Approved(act.id))
        return True

    async def _children(self) -> list[Child]:
        """The children that serve this session. Only the Claude CLI has one for each session."""
        runtime = self._act.runtime
        cwd = self._workspace if runtime == "claude-cli" else None
        return await run_in_thread(find_children, self._setup.commands[runtime][0], cwd)

    async def _signal(self, children: list[Child], *, task_status: anyio.abc.TaskStatus) -> None:
        """Kill the children, or freeze them for a while."""
        act = self._act
        sent = signal.SIGKILL if act.kind == "kill child" else signal.SIGSTOP
        self._report(records.Signalled(act.id, sent.name, [c.program.pid for c in children]))
        _send(children, sent)
        self._moments["signal"].set()
        task_status.started()
        if sent == signal.SIGKILL:
            while any(child.guardian.is_running() for child in children):
                await anyio.sleep(0.01)
        else:
            try:
                await anyio.sleep(act.seconds)
            finally:
                _send(children, signal.SIGCONT)
        self._report(records.Released(act.id))

    async def _clear(self) -> None:
        await (self._session.delete() if self._act.deletes else self._session.reset())

    async def _compact(self) -> None:
        # If the host was killed before it stored the turn before, there is nothing to compact.
        if (await self._session.status()).turns:
            try:
                result = await self._session.compact(self._seen.append)
            except HostError as error:
                result = error.result
            self._report(self._ending(result))

    def _ending(self, result: TurnResult) -> records.Ended:
        def seen(kind: type) -> list:
            return [event for event in self._seen if isinstance(event, kind)]

        last = [message.item_id for message in seen(events.Message)][-1:]
        return records.Ended(
            act=self._act.id,
            status=result.status,
            ends=len(seen(events.TurnEnded)),
            error_kind=result.error and result.error.kind,
            error=result.error.message if result.error else "",
            text=result.text,
            streamed="".join(d.text for d in seen(events.TextDelta) if d.item_id in last),
            thread=result.thread,
            replay_safe=result.replay_safe,
            notices=[f"{notice.kind}: {notice.message}" for notice in seen(events.Notice)],
        )


def _send(children: list[Child], sent: signal.Signals) -> None:
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.program.send_signal(sent)
