"""The commands' exit codes, and the JSON that a failed command prints."""

from collections.abc import Container

from harness_host.cli._print import print_json
from harness_protocol import TurnResult, events
from harness_protocol.errors import HostError

INTERRUPTED = 130
_NOTHING_TO_SHOW = 8
_CODES = {
    "config": 2,
    "input": 2,
    "selection": 3,
    "handshake": 4,
    "auth": 5,
    "rate_limit": 6,
    "usage_limit": 6,
    "overloaded": 6,
    "timeout": 7,
    "stalled": 7,
    "budget": 7,
    "invalid_output": 8,
    "crashed": 9,
    "protocol": 9,
}


def exit_code(kind: str) -> int:
    """The exit code for an `error.kind`."""
    return _CODES.get(kind, 1)


def turn_exit_code(result: TurnResult) -> int:
    if result.error is not None:
        return exit_code(result.error.kind)
    if result.status == "interrupted":
        return INTERRUPTED
    return _NOTHING_TO_SHOW if result.outcome else 0


def result_of(error: HostError | None) -> TurnResult:
    """The result of a turn that was stopped by `error`, or else by Ctrl-C before it began."""
    if error is None:
        return TurnResult(status="interrupted")
    return error.result or TurnResult(status="failed", error=error.info)


def print_failure(error: HostError | None, command: str | None, flags: Container[str]) -> None:
    """Print the JSON that `--json` or `--jsonl` promises, for a command that stopped early."""
    runs_turn = command == "run" and "--detach" not in flags
    if runs_turn and "--json" in flags:
        print_json(result_of(error))
    elif runs_turn and "--jsonl" in flags:
        print_json(events.TurnEnded(result_of(error)))
    elif error is not None and ("--json" in flags or "--jsonl" in flags):
        print_json({"error": error.info})
