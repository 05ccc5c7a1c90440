import asyncio
import dataclasses
import json
import sys
from contextvars import ContextVar

import anyio
import msgspec
import pytest
from msgspec.structs import replace

from harness_codex.testing import FakeCodex, call, say
from harness_host import Host, Media, ToolResult, TurnContext, errors, events, hooks, tool
from harness_host.config import load_config
from harness_protocol import (
    Approval,
    Option,
    Question,
    Secrets,
    ToolCall,
    format_questions,
    parse_answers,
)
from programs import ROOT
from puppet import ABLE, Hold, Puppet, events_of, host_of, of_type, plugin

pytestmark = pytest.mark.anyio


class Caller:
    """A play that makes some calls, and keeps what it gets back."""

    def __init__(self, *calls, method="call_tool"):
        self.calls, self.method, self.results = calls, method, []

    async def __call__(self, attempt, host):
        for each in self.calls:
            self.results.append(await getattr(host, self.method)(each))
        host.emit(events.Message("m", "done"))


def hooked(name, *handlers):
    return plugin(lambda api: [api.register_hook(name, handler) for handler in handlers])


async def yes(request):
    return True


async def broken(request):
    raise KeyError("the raw secret")


@pytest.fixture
def ran():
    return []


@pytest.fixture
def refund(ran):
    @tool
    async def refund(order: int) -> str:
        """Refund an order."""
        ran.append(order)
        return f"refunded {order}"

    return refund


REFUND = ToolCall("c1", "refund", {"order": 7})


async def test_a_call_passes_through_the_pipeline_in_order(refund, ran):
    async def middleware(event):
        ran.append("middleware")
        return ToolResult(event.result.text.upper())

    async def approve(request):
        ran.append("approve")
        assert (request.tool, request.arguments, request.session) == ("refund", {"order": 8}, "s")
        return True

    def before(event):
        ran.append("before")
        return hooks.ToolDecision(require_approval=True, arguments={"order": 8})

    def register(api):
        api.register_hook("before_tool_call", before)
        api.register_middleware(middleware)
        api.register_hook("after_tool_call", lambda event: ran.append(event.result.text))

    caller, mine = Caller(REFUND), plugin(register, middleware_runtimes=("*",))
    async with host_of(Puppet(caller), plugins=[mine], tools=[refund], approve=approve) as host:
        result = await host.session("s").run("hi")
        transcript = await host.session("s").transcript()
    assert ran == ["before", "approve", 8, "middleware", "REFUNDED 8"]
    assert caller.results[0].text == transcript[1].text == "REFUNDED 8"
    assert not result.replay_safe


async def test_a_tool_gets_its_context_and_its_media_reaches_the_result(workspace):
    @tool(replay_safe=True)
    def draw(context: TurnContext) -> Media:
        """Draw."""
        return Media(f"{context.session} {context.channel}".encode(), "image/png")

    async with host_of(Puppet(Caller(ToolCall("c", "draw"))), tools=[draw]) as host:
        result = await host.session("s", channel="sms").run("hi")
    assert result.media == (Media(b"s sms", "image/png"),)
    assert result.replay_safe


async def test_what_goes_wrong_in_a_tool_goes_back_to_the_model(refund, anyio_backend):
    @tool(timeout=0.01)
    async def misbehave(how: str) -> str:
        """Go wrong."""
        if how == "raise":
            raise ValueError("no stock")
        if how == "exit":
            sys.exit(2)
        if how == "cancel" and anyio_backend == "asyncio":
            raise asyncio.CancelledError
        await anyio.sleep_forever()

    wrongs = [
        ToolCall(how, "misbehave", {"how": how}) for how in ("raise", "exit", "hang", "cancel")
    ]
    caller = Caller(ToolCall("a", "refund", {"order": "x"}), ToolCall("b", "ghost"), *wrongs)
    async with host_of(Puppet(caller), tools=[refund, misbehave]) as host:
        seen = await events_of(host.stream("hi"))
    assert seen[-1].result.text == "done"
    assert [end.status for end in of_type(seen, events.ToolFinished)] == ["failed"] * 6
    causes = ["order", "no tool called ghost", "no stock", "exit(2)", "timed out"]
    for cause, result in zip(causes, caller.results[:5], strict=True):
        assert result.is_error
        assert cause in result.text


async def test_a_call_reported_twice_runs_once(refund, ran):
    caller = Caller(REFUND, REFUND, replace(REFUND, arguments={"order": 8}))
    async with host_of(Puppet(caller), tools=[refund]) as host:
        seen = await events_of(host.stream("hi"))
    assert ran == [7, 8]
    assert caller.results[0] == caller.results[1]
    assert len(of_type(seen, events.ToolFinished)) == 2


async def truthy(request):
    return "no"


@pytest.mark.parametrize(
    ("approve", "reason"), [(None, "no approve handler"), (broken, "failed"), (truthy, "True or")]
)
async def test_nothing_is_approved_by_default_or_by_accident(refund, ran, approve, reason):
    guarded = dataclasses.replace(refund, needs_approval=True)
    async with host_of(Puppet(Caller(REFUND)), tools=[guarded], approve=approve) as host:
        seen = await events_of(host.session("s").stream("hi"))
        assert (await host.session("s").transcript())[1].status == "denied"
    (decided,) = of_type(seen, events.ApprovalDecided)
    assert (decided.id, decided.approved) == (of_type(seen, events.ApprovalRequested)[0].id, False)
    assert reason in decided.reason
    assert ran == []


async def test_neither_the_turns_clock_nor_the_tools_runs_while_a_person_decides(refund, ran):
    async def slow(request):
        # A later turn with the same limit times out, so this one's time would be up too.
        with pytest.raises(errors.TurnTimeoutError):
            await host.run("hi", model="idle/m")
        return True

    idle = Puppet(lambda *_: anyio.sleep_forever(), id="idle")
    guarded = dataclasses.replace(refund, needs_approval=True, timeout=0.5)
    async with host_of(Puppet(Caller(REFUND)), idle, tools=[guarded], timeout=1) as host:
        assert (await host.run("hi", approve=slow)).text == "done"
    assert ran == [7]


async def test_a_waiting_approval_holds_up_nobody_and_ends_with_its_turn():
    asked, ended = anyio.Event(), []

    async def never(request):
        asked.set()
        try:
            await anyio.sleep_forever()
        finally:
            ended.append(request.command)

    async def play(attempt, link):
        host._tasks.spawn(link.approve, Approval(tool="exec", command="rm -r x"))
        await anyio.sleep_forever()

    async with host_of(Puppet(play), Puppet(id="other"), approve=never) as host:
        async with host.stream("hi") as turn:
            await asked.wait()
            assert (await host.run("hi", model="other/m")).text == "re: hi"
            await turn.interrupt()
            assert [event.type async for event in turn][-2:] == ["approval_decided", "turn_ended"]
        assert ended == ["rm -r x"]


@pytest.mark.parametrize(
    ("config", "offered", "denied"),
    [
        ({"tools": {"deny": ["REF*", "bash"]}}, [], ("exec",)),
        ({"tools": {"deny": ["group:fs"]}}, ["refund"], ("apply_patch", "read")),
        ({"tools": {"allow": ["refund", "exec"], "deny": ["exec"]}}, ["refund"], None),
        (
            {
                "tools": {"allow": ["read"]},
                "agents": {"list": [{"id": "main", "tools": {"allow": ["refund", "read"]}}]},
            },
            [],
            ("exec", "apply_patch", "web_search"),
        ),
    ],
)
async def test_policy_holds_for_host_and_native_tools(refund, ran, config, offered, denied):
    natives = ("exec", "apply_patch", "read", "web_search")
    refused = []

    async def play(attempt, host):
        await host.call_tool(REFUND)
        for name in natives:
            if not (await host.check_tool(ToolCall(name, name))).allowed:
                refused.append(name)

    puppet = Puppet(play)
    async with host_of(puppet, config=config, tools=[refund], model="puppet/m") as host:
        await host.run("hi")
    (attempt,) = puppet.attempts
    assert [spec.name for spec in attempt.tools] == offered
    assert len(ran) == len(offered)
    assert attempt.check_tools
    assert tuple(refused) == attempt.denied_tools == (denied or natives)


async def test_policy_follows_an_agents_replaced_rules(refund):
    strict = load_config({"tools": {"deny": ["refund", "exec"]}}).agent().tool_rules
    puppet = Puppet()
    async with host_of(puppet, tools=[refund]) as host:
        await host.run("hi")
        host.config.default_agent = replace(host.config.agent(), tool_rules=strict)
        await host.run("hi")
    before, after = puppet.attempts
    assert (len(before.tools), before.denied_tools) == (1, ())
    assert (len(after.tools), after.denied_tools) == (0, ("exec",))


@pytest.mark.parametrize(
    "hook",
    [
        broken,
        lambda event: {"block": False},
        lambda event: hooks.ToolDecision(block=True, reason="no"),
        lambda event: hooks.ToolDecision(arguments={"order": "rewritten"}),
    ],
    ids=["raises", "returns nonsense", "blocks", "rewrites badly"],
)
async def test_a_hook_that_objects_or_fails_stops_host_and_native_calls(refund, ran, hook):
    verdicts = []

    async def play(attempt, host):
        verdicts.append(not (await host.call_tool(REFUND)).is_error)
        verdicts.append((await host.check_tool(ToolCall("n", "exec", {"command": "ls"}))).allowed)

    guard = hooked("before_tool_call", hook, lambda event: None)
    async with host_of(Puppet(play), plugins=[guard], tools=[refund]) as host:
        assert (await host.run("hi")).replay_safe
    assert (verdicts, ran) == ([False, False], [])


async def test_middleware_fails_closed_and_runs_only_on_its_runtimes(refund):
    mine = plugin(lambda api: api.register_middleware(broken), middleware_runtimes=("a",))
    a, b = Caller(REFUND), Caller(REFUND)
    async with host_of(
        Puppet(a, id="a"), Puppet(b, id="b"), plugins=[mine], tools=[refund]
    ) as host:
        await host.run("hi")
        await host.run("hi", model="b/m")
    assert a.results == [
        ToolResult("The tool ran, but the middleware of plugin mine failed.", is_error=True)
    ]
    assert b.results == [ToolResult("refunded 7")]


async def test_tools_add_up_and_names_are_checked(refund):
    puppet = Puppet(contract=replace(ABLE, reserved_names=("shell",)))
    async with host_of(puppet, tools=[refund]) as host:
        session = host.session("s", tools=[dataclasses.replace(refund, name="second")])
        await session.run("hi", tools=[dataclasses.replace(refund, name="third")])
        with pytest.raises(errors.ConfigError, match="would shadow the tool shell"):
            await session.run("hi", tools=[dataclasses.replace(refund, name="shell")])
        with pytest.raises(errors.ConfigError, match="@tool"):
            await session.run("hi", tools=[print])
    assert [[spec.name for spec in a.tools] for a in puppet.attempts] == [
        ["refund", "second", "third"]
    ]


@pytest.mark.parametrize(
    "case",
    json.loads((ROOT / "tests" / "cases" / "user_input.json").read_text()),
    ids=lambda case: case["name"],
)
def test_answers_are_normalised(case):
    questions = msgspec.convert(case["questions"], list[Question])
    assert parse_answers(questions, case["reply"]) == case["answers"]


COLOUR = Question(id="c", question="Which?", options=(Option("Red", "warm"), Option("Blue")))
PIN = Question(id="pin", header="PIN", question="Your PIN?", is_secret=True)


def test_questions_read_well():
    assert format_questions([COLOUR]) == "Which?\n  1. Red - warm\n  2. Blue"
    assert format_questions([COLOUR, PIN]).split("\n\n")[1].startswith("2. PIN\nYour PIN?\n")


async def test_a_question_reaches_ask_and_a_secret_answer_is_not_stored(home):
    async def ask(request):
        assert "2. Blue" in request.prompt
        return {"c": "2", "pin": "0042"}

    async def play(attempt, host):
        answers = await host.ask([COLOUR, PIN])
        host.emit(events.Message("m", f"{answers['c'][0]} and {answers['pin'][0]}"))

    capture = home / "runs.jsonl"
    async with host_of(Puppet(play), ask=ask, config={"researchCapture": str(capture)}) as host:
        assert (await host.session("s").run("hi")).text == "Blue and 0042"
        assert (await host.session("s").transcript())[1].text == "Blue and [redacted]"
    assert "Blue and [redacted]" in capture.read_text()
    assert "and 0042" not in capture.read_text()


@pytest.mark.parametrize("ask", [None, broken])
async def test_a_question_that_nobody_answers_gets_no_answer_and_a_notice(ask):
    caller = Caller([COLOUR], method="ask")
    async with host_of(Puppet(caller), ask=ask) as host:
        seen = await events_of(host.stream("hi"))
    assert caller.results == [{"c": []}]
    assert "unanswered" in of_type(seen, events.Notice)[0].message


async def test_a_tool_sees_the_context_variables_of_its_own_turns_caller():
    tenant, seen = ContextVar("tenant", default=None), []

    @tool
    async def whose() -> None:
        """Note the tenant."""
        seen.append(tenant.get())

    with FakeCodex(default=[call("whose"), say("ok")]) as fake:
        async with Host(fake.config(), tools=[whose]) as host:
            for name in ("first", "second"):
                token = tenant.set(name)
                await host.run("hi")
                tenant.reset(token)
            await host.run("hi")
    assert seen == ["first", "second", None]


@pytest.mark.parametrize(
    ("reply", "answers"),
    [
        ("2) 0042\n1. Blue", {"c": ["Blue"], "pin": ["0042"]}),
        ("1\n1:30", {"c": ["Red"], "pin": ["1:30"]}),
        ({"pin": 0}, {"c": [], "pin": ["0"]}),
    ],
)
def test_a_reply_may_repeat_our_numbering_or_look_like_it(reply, answers):
    assert parse_answers([COLOUR, PIN], reply) == answers


async def test_a_secret_answer_garbles_no_other_session():
    async def ask(request):
        return "e"

    async def play(attempt, host):
        if attempt.prompt == "hold":
            await host.ask([PIN])
        await hold(attempt, host)

    hold = Hold()
    async with host_of(Puppet(play), ask=ask) as host:
        secretive = await host.session("a").start("hold")
        await hold.reached.wait()
        await host.session("b").run("Where?")
        hold.release.set()
        await secretive.wait()
        stored = [[e.text for e in await host.session(key).transcript()] for key in "ab"]
    assert stored == [["hold", "r[redacted]: hold"], ["Where?", "re: Where?"]]


def test_only_variables_that_hold_secrets_are_masked():
    names = ["GIT_AUTHOR_NAME", "SSH_AUTH_SOCK", "TLS_KEY_FILE", "API_KEY", "Authorization"]
    (secrets := Secrets()).add_named({name: f"<{name}>" for name in names})
    assert [name for name in names if secrets.redact(f"<{name}>") == "[redacted]"] == names[-2:]


async def test_a_failing_approve_handler_is_logged_when_no_stream_reports_it(caplog):
    caller = Caller(Approval(tool="exec"), method="approve")
    async with host_of(Puppet(caller), approve=broken) as host:
        await host.run("hi")
    assert caller.results == [False]
    assert "the approve handler failed" in caplog.text
