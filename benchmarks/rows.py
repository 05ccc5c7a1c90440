"""The rows that `compare.py` prints, with their targets."""

from typing import NamedTuple


class Row(NamedTuple):
    """`ours` and `other` each name a client, and after a dot one of the figures that it reports.

    `target` bounds their ratio, or our figure itself if there is no other.
    """

    work: str
    server: str
    unit: str
    workload: str
    sense: str
    target: float
    ours: str = "both"
    other: str | None = "both.base"


SLOW = {"codex_60s", "codex_crowd", "embedded_long", "long_session", "idle_worker"}

# fmt: off
ON_REAL_PROGRAMS = [
    Row('`harness-host run "hi"`; `codex exec`', "Codex", "ms", "run_command", "≤", 2),
    Row("Next turn, at once; SDK sync", "Codex", "ms", "codex_next", "≤", 1.1),
    Row("Next turn, after 2 s; SDK sync", "Codex", "ms", "codex_2s", "≤", 1.1),
    Row("Next turn, after 60 s; SDK sync", "Codex", "ms", "codex_60s", "≤", 1.1),
    Row("100 sessions at once; SDK async", "Codex", "turns/s", "codex_crowd", "≥", 1.5),
    Row("Submitted turn; our direct turn", "Codex", "ms", "submitted", "≤", 1.3),
    Row("Next turn, at once; `claude-agent-sdk`", "Claude CLI", "ms", "claude_next", "≤", 1.1),
    Row("CPU of embedded's 1,000th turn; bare loop", "None", "ms", "embedded_long", "≤", 1.2),
]

ON_THE_STAND_IN = [
    Row("Import, spawn and first turn; SDK sync", "Stand-in", "ms", "start", "≤", 0.2,
        "ours", "sdk_sync"),
    Row("Memory after a turn; SDK sync", "Stand-in", "MiB", "start", "≤", 0.65,
        "ours.memory", "sdk_sync.memory"),
    Row("CPU per event, flood; SDK sync", "Stand-in", "µs", "flood", "≤", 1 / 6,
        "ours", "sdk_sync"),
    Row("CPU per event, flood; SDK async", "Stand-in", "µs", "flood", "≤", 1 / 40,
        "ours", "sdk_async"),
    Row("CPU per event, one a ms; SDK async", "Stand-in", "µs", "paced", "≤", 1 / 1.5,
        "ours", "sdk_async"),
    Row("100 turns at once; SDK async", "Stand-in", "events/s", "crowd", "≥", 15,
        "ours", "sdk_async"),
    Row("Host tool round trip; SDK sync", "Stand-in", "µs", "tool", "≤", 2.5,
        "ours", "sdk_sync"),
    Row("A turn beside 499 waiting; alone", "Stand-in", "ms", "beside_waiting", "≤", 2,
        "ours", "ours.base"),
    Row("Threads added by those 499", "Stand-in", "", "beside_waiting", "≤", 0,
        "ours.threads", None),
    Row("Memory growth, reader stalled", "Stand-in", "MiB", "stalled", "≤", 16,
        "ours", None),
    Row("A turn after 10,000; after 10", "Stand-in", "ms", "long_session", "≤", 1.5,
        "ours", "ours.base"),
    Row("Search in 100,000 messages; in 10,000", "None", "ms", "search", "≤", 10,
        "ours", "ours.base"),
    Row("An idle worker's share of one CPU", "None", "%", "idle_worker", "≤", 1,
        "ours", None),
    Row("`--help`; bare imports", "None", "ms", "command", "≤", 2,
        "help", "floor"),
    Row("`status`; bare imports", "None", "ms", "command", "≤", 2,
        "status", "floor"),
]
# fmt: on
