"""The check of submitted turns that are not getting anywhere."""

from collections import defaultdict
from collections.abc import Sequence

from harness_host.doctor._finding import Finding
from harness_host.doctor._wording import named
from harness_host.store._interface import SessionStore
from harness_host.store._turn_records import StoredTurn
from harness_host.store._turn_states import must_end


async def check_turns(store: SessionStore) -> list[Finding]:
    # A turn that must end waits for nothing: whoever next looks at it stores its end.
    turns = [turn for turn in await store.turns.unended() if turn.is_owned or not must_end(turn)]
    queued = [turn for turn in turns if turn.is_submitted and turn.state == "queued"]
    findings = []
    if queued and not await store.hosts.has_worker():
        problem = f"no worker is running for {_name(queued)}"
        remedy = "start one with `harness-host worker` or `host.work()`"
        findings.append(Finding("turns", "queued", "warning", f"{problem}; {remedy}"))
    left = defaultdict(list)
    for turn in queued:
        if turn.reason:
            left[turn.reason].append(turn)
    for reason, alike in left.items():
        problem = f"the last worker left {_name(alike)}, because it {reason}"
        remedy = "start a worker that can go on, or use `harness-host turns interrupt`"
        findings.append(Finding("turns", "left by a worker", "warning", f"{problem}; {remedy}"))
    if waiting := [turn for turn in turns if turn.state == "waiting"]:
        note = f"a person has yet to answer {_name(waiting)}; see `harness-host requests list`"
        findings.append(Finding("turns", "waiting", "note", note))
    return findings


def _name(turns: Sequence[StoredTurn]) -> str:
    return named("turn", [turn.id for turn in turns])
