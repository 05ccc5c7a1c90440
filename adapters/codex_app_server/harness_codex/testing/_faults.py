"""Carries out the faults that act at one moment, such as a crash.

Faults that change behaviour for a whole turn or process are checked in the code that they affect.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import NoReturn

from harness_codex.testing._control import Director
from harness_codex.testing._threads import Thread
from harness_codex.testing._tools import start_command
from harness_codex.testing._turn import Interrupted, Turn
from harness_protocol.script import Usage

_MIB = 1 << 20


def crash() -> NoReturn:
    print("fatal: the fake app-server was told to crash", file=sys.stderr, flush=True)
    os._exit(3)


def start_children(director: Director) -> list[int]:
    """Start the processes that the faults call for, and return their ids."""
    faults, lifeline = director.settings.faults, director.lifeline
    linger = "sleep 300" if lifeline is None else "cat"

    def spawn(script: str, *, new_session: bool, stdout: int | None) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            ["/bin/sh", "-c", f"trap '' TERM HUP; {script}"],
            stdin=subprocess.DEVNULL if lifeline is None else lifeline,
            stdout=stdout,
            stderr=None if stdout is None else subprocess.DEVNULL,
            start_new_session=new_session,
            env={"PATH": os.defpath},
        )

    pids = []
    if "pipe-holder" in faults:
        pids.append(spawn(f"exec {linger}", new_session=True, stdout=None).pid)
    if "stubborn" in faults:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for apart in (False, True):
            pids.append(spawn(f"exec {linger}", new_session=apart, stdout=subprocess.DEVNULL).pid)
        daemon = f"exec 3<&0; {linger} <&3 >/dev/null & echo $!"
        pids.append(int(spawn(daemon, new_session=True, stdout=subprocess.PIPE).communicate()[0]))
    return pids


def _crash_in_command(turn: Turn) -> None:
    start_command(turn, "make deploy")
    crash()


def _half_line(turn: Turn) -> None:
    turn.wire.write(b'{"method":"item/agentMessage/delta","params":{"del')
    crash()


def _close_stdout(turn: Turn) -> None:
    turn.wire.freeze()
    os.close(1)


def _long_line(turn: Turn, mebibytes: int) -> None:
    item, output = start_command(turn, "cat big.log"), "x" * (mebibytes * _MIB)
    completed = {**item, "status": "completed", "aggregatedOutput": output, "exitCode": 0}
    turn.notify("item/completed", item=completed, **turn.stamp("completedAtMs"))


def _overlong_line(turn: Turn) -> None:
    _long_line(turn, 65)
    turn.sleep(None)


def _self_interrupt(turn: Turn) -> None:
    raise Interrupted


def _usage_limit_retry(turn: Turn) -> None:
    turn.report_error("Reconnecting... 1/5", "usageLimitExceeded", will_retry=True)
    turn.sleep(None)


def _flood_stderr(turn: Turn) -> None:
    for _ in range(50):
        sys.stderr.buffer.write(b"e" * 1_000_000)
    sys.stderr.flush()


def _nest_deeply(turn: Turn) -> None:
    turn.wire.write(b'{"method":"fake/deep","params":{"a":%b%b}}\n' % (b"[" * 10**5, b"]" * 10**5))


def _unknown_messages(turn: Turn) -> None:
    turn.notify("hologram/updated", brightness=7)
    turn.complete_item(turn.start_item("hologram", "holo"))
    turn.notify("turn/plan/updated", plan=[], hologram=True)


def _retry(turn: Turn) -> None:
    turn.message = None
    info = {"responseStreamDisconnected": {"httpStatusCode": None}}
    turn.report_error("Reconnecting... 1/5", info, will_retry=True)


def _subagent(turn: Turn) -> None:
    thread = Thread(turn.thread.director, turn.thread.store, turn.thread.overrides)
    thread.start({"ephemeral": True})
    other, text = Turn(turn.wire, thread), "The subagent's answer."
    other.begin()
    item = other.start_item("agentMessage", "msg", text="", phase="final_answer")
    other.notify("item/agentMessage/delta", itemId=item["id"], delta=text)
    other.complete_item(item, text=text)
    other.count(Usage())
    other.end("completed")


def _late_item(turn: Turn) -> None:
    item = start_command(turn, "sleep 1")
    turn.afterwards.append(lambda: turn.complete_item(item, status="completed", exitCode=0))


STRIKES: dict[str, Callable[[Turn], object]] = {
    "crash": lambda _: crash(),
    "crash-in-command": _crash_in_command,
    "half-line": _half_line,
    "closed-stdout": _close_stdout,
    "hang": lambda turn: turn.wire.freeze(),
    "overlong-line": _overlong_line,
    "self-interrupt": _self_interrupt,
    "usage-limit-retry": _usage_limit_retry,
    "noise": lambda turn: turn.wire.write(b"WARN a stray log line\n\xff\xfe\x80\n[1, 2]\n"),
    "stderr-flood": _flood_stderr,
    "long-line": lambda turn: _long_line(turn, 20),
    "deep-nesting": _nest_deeply,
    "unknown-messages": _unknown_messages,
    "unknown-request": lambda turn: turn.ask("hologram/requestApproval"),
    "retry": _retry,
    "subagent": _subagent,
    "late-item": _late_item,
    "duplicates": lambda turn: turn.change(copies=2),
    "late-steer": lambda turn: turn.wait_until(lambda: turn.refused_steer),
}
