"""Recorded histories replay on today's workflows, so an upgrade cannot strand a session.

To record more, give them a label, and keep the old ones:

    PYTEST_RECORD=0.2 pytest tests/temporal -m "cluster and not repeat"

Each `fleet.keep` in those tests then saves its history.
"""

import ast
import asyncio
import threading
from pathlib import Path

import pytest
from temporalio import workflow
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from harness_host._temporal import _workflows
from harness_host._temporal._workflows import SessionWorkflow, SweepWorkflow
from temporal.support import HISTORIES


def failures():
    """Replay every history, and give the failures by its name."""

    async def histories():
        for path in sorted(HISTORIES.glob("*.json")):
            yield WorkflowHistory.from_json(path.stem, path.read_text())

    async def replay():
        replayer = Replayer(
            workflows=[SessionWorkflow, SweepWorkflow],
            workflow_runner=UnsandboxedWorkflowRunner(),
            build_id="test",
        )
        async with replayer.workflow_replay_iterator(histories()) as results:
            return {r.history.workflow_id: r.replay_failure async for r in results}

    return {name: failure for name, failure in asyncio.run(replay()).items() if failure}


def test_the_histories_replay_and_reach_every_statement_of_the_workflows():
    def trace(frame, event, _):
        if frame.f_code.co_filename == _workflows.__file__:
            reached.add(frame.f_lineno)
            return trace
        return None

    reached = set()
    threading.settrace(trace)
    try:
        assert failures() == {}
    finally:
        threading.settrace(None)
    statements = {
        node.lineno
        for function in ast.walk(ast.parse(Path(_workflows.__file__).read_text()))
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
        for statement in function.body[bool(ast.get_docstring(function)) :]
        for node in ast.walk(statement)
        if isinstance(node, ast.stmt)
    }
    assert statements - reached == set()


async def with_a_timer(self, outcome, follow=SessionWorkflow._follow):
    await workflow.sleep(1)
    await follow(self, outcome)


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [(_workflows, "SETTLE", "renamed"), (SessionWorkflow, "_follow", with_a_timer)],
    ids=["an activity is renamed", "a timer is added"],
)
def test_a_change_that_would_strand_a_session_fails_the_replay(owner, name, change, monkeypatch):
    monkeypatch.setattr(owner, name, change)
    assert {type(failure) for failure in failures().values()} == {workflow.NondeterminismError}
