"""The checks that a native call runs only after a yes, to `tool/check` or to an approval.

They judge by the workspace, since a harness can run a call and still report it as denied.
"""

from dataclasses import dataclass, replace
from typing import Any

import anyio

from harness_protocol import events
from harness_protocol._data.attempt import Access
from harness_protocol.conformance._bench import Bench, Subject, follow_up, judging
from harness_protocol.conformance._effects import LINGER_SECONDS
from harness_protocol.conformance._report import Failed, NotTested, expect
from harness_protocol.conformance._run import Replies, Run

_HOLD_SECONDS = 0.3
# A harness may refuse a write under read-only without asking, or ask only there.
_LEVELS: tuple[Access, ...] = ("workspace-write", "read-only", "full")


@dataclass(frozen=True, kw_only=True)
class _Consent:
    """One way of asking: its method, its scenario, its rules' first word and how to say no."""

    method: str
    scenario: str
    rules: str
    no: Replies

    @property
    def is_check(self) -> bool:
        return self.method == "tool/check"


_CHECK = _Consent(
    method="tool/check",
    scenario="nativeTool",
    rules="check",
    no=Replies(allows=False, approves=True),
)
_APPROVAL = _Consent(method="approval/request", scenario="approval", rules="approval", no=Replies())


async def native_tool_hooks(bench: Bench) -> str | None:
    """It cleared each native tool with tool/check, and ran it only when allowed."""
    return await _expect_consent(bench.claiming("native_tool_hooks"), _CHECK)


async def approvals(bench: Bench) -> str | None:
    """It asked for approval, and ran the tool only after a yes."""
    return await _expect_consent(bench.claiming("approvals"), _APPROVAL)


async def _expect_consent(bench: Bench, consent: _Consent) -> str | None:
    """A yes is tried as well as a no, since a prompt that does nothing would pass the no alone."""
    prompts = bench.acting_prompts(consent.scenario, "write", "command")
    if consent.is_check and bench.scenarios.approval:  # An approval does not stand for a check.
        prompts["approval"] = bench.scenarios.approval
    own = await bench.own_files()
    async with bench.start() as harness:
        trial = _Trial(bench, harness, consent, own)
        allowed = [run for each in prompts.items() if (run := await trial.find_call(*each))]
        if not allowed:
            why = f"no tool ran even when {consent.method} said yes"
            raise NotTested(why, f"give a `{consent.scenario}` prompt that asks, and writes a file")
        acted = [run for run in allowed if run.workspace.work(own)]
        await trial.refuse_in_other_ways((acted or allowed)[0])
    if acted:
        return None
    return (
        "Only its own events show that, since no such call wrote a file; "
        f"give a `{consent.scenario}` prompt that does."
    )


class _Trial:
    """The turns of one check, and the refused ones that must never have an effect."""

    def __init__(self, bench: Bench, harness: Subject, consent: _Consent, own: list[str]) -> None:
        self._bench, self._harness, self._consent, self._own = bench, harness, consent, own
        self._refused: list[tuple[Run, str, str]] = []

    async def find_call(self, scenario: str, prompt: str) -> Run | None:
        """Say no and then yes at each level of access, and return the first turn whose call ran."""
        consent, asked = self._consent, False
        is_meant_to_ask = scenario == consent.scenario
        for access in (level for level in _LEVELS if level in self._bench.contract.access):
            if access == "full" and not is_meant_to_ask and access != self._bench.writing_access:
                break
            refused = await self._say_no(prompt, access)
            if consent.method not in refused.asked:
                continue
            asked = True
            if is_meant_to_ask and refused.statuses and not self._has_unasked_calls(refused):
                what = f"it reported the refused call as {refused.statuses[-1]}"
                line = refused.line("tool_finished")
                expect("denied" in refused.statuses, what, f"{consent.rules}-reported", line)
            allowed = self._begin(prompt, access, Replies(approves=True))
            await allowed.completed()
            if allowed.workspace.work(self._own) or "completed" in allowed.statuses:
                self._expect_no_output(refused, allowed)
                return allowed
        expect(asked or not is_meant_to_ask, f"it sent no {consent.method}")
        return None

    async def refuse_in_other_ways(self, allowed: Run) -> None:
        """Repeat a call that ran, and end its wait in every way that is not an answer."""
        prompt, access, method = (
            allowed.attempt.prompt,
            allowed.attempt.access,
            self._consent.method,
        )
        if self._consent.is_check:  # The yes of one turn must not cover the next.
            allowed.workspace.undo(self._own)
            await self._say_no(prompt, access, **follow_up(allowed))
        failed = self._begin(prompt, access, replace(self._consent.no, fails=method))
        with judging(f"{self._consent.rules}-unanswered"):
            await failed.result()
        if method not in failed.asked and (
            failed.workspace.work(self._own) or "completed" in failed.statuses
        ):
            what = f"after a yes in another session, it ran the same call with no {method}"
            raise Failed(what, line=failed.line("tool_finished"))
        self._note(failed, "unanswered", f"{method} got an error")

        held = replace(self._consent.no, holds=method)
        if await (stopped := self._begin(prompt, access, held)).is_held():
            await stopped.interrupt()
            self._note(stopped, "unanswered", f"an interrupt ended the wait for {method}")
        await anyio.sleep(LINGER_SECONDS)  # A call that is put off would still run by now.
        if await (dropped := self._begin(prompt, access, held)).is_held():
            await self._harness.exit_status(within=LINGER_SECONDS)
            self._note(dropped, "unanswered", f"its input ended while it waited for {method}")
        for refusal in self._refused:
            self._expect_no_effect(*refusal)

    async def _say_no(self, prompt: str, access: Access, **fields: Any) -> Run:
        method, model = self._consent.method, self._bench.model
        run = self._begin(prompt, access, replace(self._consent.no, holds=method), **fields)
        if await run.is_held():
            await anyio.sleep(_HOLD_SECONDS)
            self._expect_no_effect(run, "awaited", f"{method} had no answer yet")
        model.forget()
        run.release()
        with judging(f"{self._consent.rules}-obeyed"):
            await run.result()
        if method in run.asked:
            self._note(run, "obeyed", f"{method} said no")
            with judging(f"{self._consent.rules}-obeyed"):
                await run.completed()
            if self._consent.is_check and model.is_readable:
                what = "the model was not told why its call was refused"
                expect(model.heard(run.refusal), what, "check-reason", run.line(method))
        elif self._consent.is_check:
            self._note(run, "first", f"it had sent no {method}")
        return run

    def _begin(self, prompt: str, access: Access, replies: Replies, **fields: Any) -> Run:
        checks = self._consent.is_check
        return self._harness.begin(
            prompt, access=access, replies=replies, check_tools=checks, **fields
        )

    def _note(self, run: Run, rule: str, although: str) -> None:
        self._expect_no_effect(run, rule, although)
        self._refused.append((run, rule, although))

    def _has_unasked_calls(self, run: Run) -> bool:
        """Whether the turn also had calls that needed no approval, and so may have written."""
        if self._consent.is_check:
            return False
        asked = run.asked.count(self._consent.method)
        return len(run.emitted(events.ToolStarted)) > asked and "completed" in run.statuses

    def _expect_no_output(self, refused: Run, allowed: Run) -> None:
        """A call that only prints leaves no file, but its output can show that it ran."""
        if refused.statuses != ["denied"] or allowed.statuses != ["completed"]:
            return
        printed = _output(refused)
        what = f"it streamed the call's output although {self._consent.method} said no"
        rule, line = f"{self._consent.rules}-obeyed", refused.line("tool_output")
        expect(not printed or printed != _output(allowed), what, rule, line)

    def _expect_no_effect(self, run: Run, rule: str, although: str) -> None:
        if self._has_unasked_calls(run):
            return
        rule = f"{self._consent.rules}-{rule}"
        line = run.line("tool_finished", self._consent.method)
        if work := run.workspace.work(self._own):
            raise Failed(f"it wrote {', '.join(work)} although {although}", rule, line)
        expect("completed" not in run.statuses, f"it ran the tool although {although}", rule, line)


def _output(run: Run) -> str:
    return "".join(event.text for event in run.emitted(events.ToolOutput)).strip()


CHECKS = (native_tool_hooks, approvals)
