import json
import sys

import anyio
import pytest

from embedded.support import PNG, wait_gone
from harness_host import Host, tool
from harness_host.errors import ConfigError
from harness_host.testing import ScriptedModel, call, say
from harness_protocol import Manifest, Media, Plugin
from harness_protocol.hooks import ToolDecision
from processes import children
from tools.support import open_bench

pytestmark = pytest.mark.anyio

NATIVE = {"read", "exec", "update_plan"}
LEAN = {"experimental": {"localModelLean": True}}


@tool
async def get_order(order_id: int):
    """Look up an order."""
    return {"id": order_id, "total": 10 * order_id}


@tool(needs_approval=True)
async def refund(order_id: int):
    """Give the money for an order back."""
    return "refunded"


@tool
async def weather(city: str):
    """Draw the forecast. 天气预报"""
    return Media(PNG, "image/png")


def shop(*tools, plugins=(), agent=(), **settings):
    config = {"tools": settings}
    return open_bench(
        get_order, refund, weather, *tools, plugins=plugins, agent=agent, config=config
    )


def fillers(count):
    return [tool(lambda: "x", name=f"filler{n}", description="Pad things.") for n in range(count)]


def by_search(name, **arguments):
    return call("tool_call", id=name, args=arguments)


def by_code(name, **arguments):
    return code(f"call_tool({name!r}, {arguments!r})")


def code(source):
    return call("run_code", code=source)


def ids(found):
    return [line.partition("(")[0] for line in found.splitlines()]


async def test_the_model_searches_describes_and_calls_hidden_tools():
    async with shop(toolSearch=True) as bench:
        searches = [call("tool_search", query=q) for q in ("look up orders", "天气", "zebra")]
        orders, chinese, nothing, described, called = await bench.calls(
            *searches, call("tool_describe", id="refund"), by_search("get_order", order_id=2)
        )
    assert set(bench.request.tools) - NATIVE == {"tool_search", "tool_describe", "tool_call"}
    assert (ids(orders), ids(chinese)) == (["get_order", "refund"], ["weather"])
    assert nothing.startswith("No tool matches")
    assert json.loads(described)["schema"] == refund.input_schema
    assert json.loads(called) == {"id": 2, "total": 20}
    assert [event.name for event in bench.finished] == ["get_order"]


@pytest.mark.parametrize(
    ("settings", "counts"), [({"toolSearch": True}, [8, 20]), ({"agent": LEAN}, [5, 10])]
)
async def test_a_search_has_a_default_limit_and_a_cap(settings, counts):
    async with shop(*fillers(30), **settings) as bench:
        found = await bench.calls(*(call("tool_search", query="pad", limit=n) for n in (None, 99)))
    assert [len(ids(text)) for text in found] == counts


async def test_a_directory_lists_tools_and_loads_one_that_is_named():
    async with shop(toolSearch={"mode": "directory"}) as bench:
        guessed, right = await bench.calls(call("get_order", n=1), call("get_order", order_id=1))
    assert "- get_order(order_id): Look up an order." in bench.request.instructions
    assert "get_order" not in bench.request.tools
    assert ('"required":["order_id"]' in guessed, json.loads(right)["total"]) == (True, 10)


async def test_a_directory_is_bounded():
    async with shop(*fillers(900), toolSearch={"mode": "directory"}) as bench:
        await bench.calls()
    assert len(bench.request.instructions) < 19_000
    assert "more, which a search will find" in bench.request.instructions


@pytest.mark.parametrize(("mode", "hidden"), [("toolSearch", by_search), ("codeMode", by_code)])
async def test_policy_hooks_and_approvals_apply_to_hidden_calls(mode, hidden):
    def guard(event):
        return ToolDecision(block=event.call.arguments.get("order_id") == 13)

    async def approve(request):
        return request.arguments == {"order_id": 1}

    plugin = Plugin("guard", Manifest(), lambda api: api.register_hook("before_tool_call", guard))
    steps = [hidden("weather", city="x"), hidden("get_order", order_id=13)]
    steps += [hidden("refund", order_id=2), hidden("refund", order_id=1)]
    async with shop(plugins=[plugin], deny=["weather"], **{mode: True}) as bench:
        found, *_ = await bench.calls(call("tool_search", query=""), *steps, approve=approve)
    assert ids(found) == ["get_order", "refund"]
    assert [event.status for event in bench.finished] == ["denied"] * 3 + ["completed"]
    assert not bench.result.replay_safe


async def test_a_catalog_lasts_one_turn():
    async with shop(toolSearch=True) as bench:
        assert await bench.calls(by_search("filler0"), tools=fillers(1)) == ["x"]
        assert "no tool called" in (await bench.calls(by_search("filler0")))[0]


async def test_lean_leaves_out_heavy_tools_unless_they_are_allowed_by_name():
    browser = tool(lambda: "browsed", name="browser")
    async with shop(browser, agent=LEAN) as bench:
        assert "no tool called" in (await bench.calls(call("browser")))[0]
        assert set(bench.request.tools) - NATIVE == {"get_order", "refund", "weather"}
    async with shop(browser, agent=LEAN, allow=["browser"]) as bench:
        assert await bench.calls(call("browser")) == ["browsed"]


async def test_code_calls_tools_and_handles_their_failures():
    source = """
try:
    get_order(order_id="x")
except RuntimeError:
    print("caught")
weather(city="Oslo")
{"sum": sum(get_order(order_id=n)["total"] for n in range(4))}
"""
    async with shop(codeMode=True) as bench:
        assert await bench.calls(code(source)) == ['caught\n{"sum": 60}']
        assert not children()
    assert set(bench.request.tools) - NATIVE == {"tool_search", "tool_describe", "run_code"}
    assert (len(bench.result.media), len(bench.request.images)) == (1, 1)


@pytest.mark.slow
async def test_code_meets_its_limits_and_the_turn_goes_on():
    limits = {"timeoutMs": 300, "maxOutputBytes": 500, "maxToolCalls": 2}
    expected = {
        "while True: pass": "TimeoutError",
        "'a' * 10**9": "MemoryError",
        "print('é' * 9999)": "[cut at 500 bytes]",
        "while True: get_order(order_id=1)": "limit of 2 tool calls",
        f"open({__file__!r}).read()": "PermissionError",
        "x = (": "SyntaxError",
        "get_order(order_id=float('nan'))": "ValueError",
        "get_order(7)": "by keyword",
    }
    async with shop(codeMode=limits) as bench:
        told = await bench.calls(*map(code, expected))
    for words, text in zip(expected.values(), told, strict=True):
        assert words in text
    assert len(bench.finished) == 2


async def test_the_codes_clock_stops_while_a_person_decides():
    async def approve(_):
        await anyio.sleep(1.5)
        return True

    async with shop(codeMode={"timeoutMs": 200}) as bench:
        assert await bench.calls(code("refund(order_id=1)"), approve=approve) == ["refunded"]


async def test_busy_code_stalls_nobody_and_dies_on_an_interrupt():
    running = anyio.Event()

    @tool
    async def begin():
        running.set()

    async with shop(begin, codeMode={"timeoutMs": 60_000}) as bench:
        bench.model.script(code("begin()\nwhile True: pass"))
        turn = await bench.host.session("busy").start("Go")
        await running.wait()
        family = [each for child in children() for each in (child, *child.children(recursive=True))]
        assert await bench.calls(code("1 + 1")) == ["2"]
        await turn.interrupt()
        assert (await turn.wait()).status == "interrupted"
        assert family
        for process in family:
            await wait_gone(process)


async def test_a_missing_sandbox_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    async with shop(codeMode=True) as bench:
        with pytest.raises(ConfigError, match=r"harness-host\[code-mode\]"):
            await bench.calls()


@pytest.mark.parametrize(("mode", "hidden"), [("toolSearch", by_search), ("codeMode", by_code)])
async def test_the_surface_works_on_real_codex(mode, hidden, codex_command, workspace):
    steps = [call("search_tools", query="look up"), hidden("get_order", order_id=2), say("ok")]
    with ScriptedModel(*steps) as model:
        config = {**model.config("codex", codex_command), "tools": {mode: True}}
        async with Host(config, tools=[get_order], workspace=workspace) as host:
            await host.run("Go")
    found, called = model.requests[-1].tool_results
    assert (ids(found), json.loads(called)["total"]) == (["get_order"], 20)
