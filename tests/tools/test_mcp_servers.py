"""What the MCP specification lets a server do, and what the config asks of a server."""

import json
import shutil
import socket
import sys
from pathlib import Path

import anyio
import psutil
import pytest

from embedded.support import only, streamed
from harness_host import events
from harness_host.config import load_config
from harness_host.doctor import examine
from harness_host.errors import ConfigError
from harness_host.testing import Gate, call, say, wait
from processes import children
from tools.support import open_bench
from wire.support import wait_until

pytestmark = pytest.mark.anyio

SERVERS = "harness_host.tools.mcp._servers"


def listed(name, **fields):
    return {"name": name, "inputSchema": {"type": "object"}, **fields}


def text(words):
    return {"type": "text", "text": words}


class Server:
    """Scripts scripted_mcp_server.py, and reads back what it was sent."""

    def __init__(self, folder):
        self.program = Path(shutil.copy(Path(__file__).with_name("scripted_mcp_server.py"), folder))
        self._path = folder / "script.json"
        self._path.with_suffix(".log").touch()
        self.script()

    def script(self, *tools, **script):
        pages = {"": {"tools": list(tools or map(listed, ["read", "write.file"]))}}
        self._path.write_text(json.dumps({"pages": pages, **script}))

    def open(self, name="shop", tools=None, **settings):
        command = [sys.executable, "-S", str(self.program), str(self._path)]
        servers = {name: {"command": command, **settings}}
        return open_bench(mcp={"servers": servers}, tools=tools or {})

    def heard(self, method):
        lines = self._path.with_suffix(".log").read_text().split("\n")[:-1]
        return [each for each in map(json.loads, lines) if each["method"] == method]


@pytest.fixture
def server(tmp_path):
    return Server(tmp_path)


async def turn(bench):
    """The MCP tools that the model had in a new turn, and that turn's notices."""
    bench.model.script(say("ok"))
    seen, result = await streamed(bench.host)
    assert result.text == "ok"
    tools = [name.removeprefix("shop__") for name in bench.model.requests[-1].tools if "__" in name]
    return tools, [notice.message for notice in only(events.Notice, seen)]


@pytest.mark.parametrize(
    ("rule", "asked"),
    [
        (True, ["read", "write"]),
        (False, []),
        (["write"], ["write"]),
        (["shop__write"], ["write"]),
        (["W*"], ["write"]),
    ],
)
@pytest.mark.slow
async def test_a_tool_that_needs_approval_does_not_run_without_it(server, rule, asked):
    server.script(listed("read"), listed("write"))
    requests = []

    async def refuse(request):
        requests.append(request.tool.removeprefix("shop__"))
        return False

    async with server.open(needsApproval=rule) as bench:
        await bench.calls(call("shop__read"), call("shop__write"), approve=refuse)
    ran = [each["params"]["name"] for each in server.heard("tools/call")]
    assert (requests, ran) == (asked, [name for name in ("read", "write") if name not in asked])


async def test_approval_follows_a_rewritten_name_and_a_misspelt_one_is_a_notice(server):
    async with server.open(needsApproval=["write.file", "raed"]) as bench:
        (_, write), [notice] = await turn(bench)
        assert await bench.calls(call(f"shop__{write}")) == ["Not run: approval was denied."]
    assert "needsApproval names 'raed'" in notice
    assert "did you mean 'read'?" in notice


@pytest.mark.parametrize(
    "mcp",
    [
        {"servers": {"shop": {"command": "x", "needApproval": True}}},
        {"servers": {"shop": {"command": "x", "requireApproval": True}}},
        {"servers": {"shop": {"command": "x", "needsApproval": "write"}}},
        {"needsApproval": True},
    ],
)
def test_a_mistaken_approval_rule_is_refused(mcp):
    with pytest.raises(ConfigError, match="needsApproval"):
        load_config({"mcp": mcp})


@pytest.mark.parametrize(
    ("fault", "words"),
    [("crash", "disk on fire"), ("refuse", "no entry"), ("hang", "still starting")],
)
@pytest.mark.slow
async def test_a_broken_server_that_is_not_required_is_a_notice(server, monkeypatch, fault, words):
    monkeypatch.setattr(f"{SERVERS}.PATIENCE_SECONDS", 0.1 if fault == "hang" else 60)
    monkeypatch.setattr(f"{SERVERS}.FIRST_BACKOFF_SECONDS", 60)
    server.script(faults={"initialize": fault})
    async with server.open(required=False) as bench:
        for _ in range(3):
            tools, [notice] = await turn(bench)
            assert (tools, words in notice, "shop" in notice) == ([], True, True)
        await wait_until(lambda: server.heard("initialize"))
    # A refusal is followed by the newer handshake, which falls back to `initialize`.
    assert len(server.heard("initialize")) == (2 if fault == "refuse" else 1)
    assert not children()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"command": "no-such-program"}, "is not installed"),
        ({"command": "sleep 60", "env": {"A": "${UNSET}"}}, "UNSET"),
        ({"command": "sleep 60", "cwd": "/no/such/folder"}, "/no/such/folder"),
        ({"url": "http://[nonsense"}, "did not start"),
    ],
)
async def test_a_missing_server_that_is_not_required_is_a_warning(settings, words):
    async with open_bench(mcp={"servers": {"shop": {**settings, "required": False}}}) as bench:
        assert words in (await turn(bench))[1][0]


@pytest.mark.slow
async def test_doctor_warns_of_a_tool_that_turns_would_leave_out(server):
    server.script(listed("odd", inputSchema={"type": "object", "minProperties": "many"}))
    async with server.open() as bench:
        findings = await examine(bench.host)
    assert [each.status for each in findings if "shop__odd" in each.message] == ["warning"]


@pytest.mark.slow
async def test_doctor_warns_of_a_server_that_turns_would_do_without():
    servers = {"shop": {"command": "no-such-program", "required": False}}
    async with open_bench(mcp={"servers": servers}) as bench:
        findings = await examine(bench.host)
    assert [each.status for each in findings if "no-such-program" in each.message] == ["warning"]


@pytest.mark.slow
async def test_no_turn_waits_for_a_retry_and_a_recovered_server_joins_again(server, monkeypatch):
    monkeypatch.setattr(f"{SERVERS}.PATIENCE_SECONDS", 600)
    monkeypatch.setattr(f"{SERVERS}.FIRST_BACKOFF_SECONDS", 0)
    server.script(faults={"initialize": "crash"})
    async with server.open(required=False) as bench:
        await turn(bench)
        server.script(faults={"initialize": "hang"})
        assert "disk on fire" in (await turn(bench))[1][0]
        await wait_until(lambda: len(server.heard("initialize")) == 2)
        server.script(listed("read"))
        for guardian in children():
            guardian.children()[0].kill()
        with anyio.fail_after(30):
            while await turn(bench) != (["read"], []):
                pass


@pytest.mark.parametrize(("deny", "times"), [([], 1), (["shop__*"], 0)])
@pytest.mark.slow
async def test_instructions_reach_a_model_that_has_the_servers_tools(server, deny, times):
    server.script(instructions="Read before you write.")
    async with server.open(tools={"deny": deny}) as bench:
        await bench.calls()
    assert bench.request.instructions.count("Read before you write.") == times


async def test_a_changed_list_holds_from_the_next_turn(server):
    server.script(listed("old"))
    async with server.open(needsApproval=["n*", "old"]) as bench:
        await turn(bench)
        server.script(listed("new"))
        assert (await turn(bench))[0] == ["old"]

        async def approve(request):
            return True

        await bench.calls(call("shop__old", announce=True), approve=approve)
        assert (await turn(bench))[0] == ["new"]
        assert await bench.calls(call("shop__new")) == ["Not run: approval was denied."]
    assert len(server.heard("tools/list")) == 2


@pytest.mark.parametrize("fault", ["refuse", "hang"])
@pytest.mark.slow
async def test_a_failure_to_list_again_keeps_the_earlier_tools(server, monkeypatch, fault):
    monkeypatch.setattr("harness_host.tools.mcp._connection.PROBE_SECONDS", 0.1)
    server.script(listed("old"))
    async with server.open() as bench:
        await bench.calls(call("shop__old", announce=True))
        server.script(faults={"tools/list": fault})
        tools, [notice] = await turn(bench)
    assert (tools, "did not list its changed tools" in notice) == (["old"], True)


async def test_every_page_is_read_and_an_odd_listing_costs_only_its_tool(server):
    odd = [
        {"name": "bare"},
        {"name": "untyped", "inputSchema": {"properties": {}}, "outputSchema": {"type": "array"}},
        {"name": "list", "inputSchema": []},
        {"inputSchema": {}},
        listed("a", annotations="none"),
    ]
    first = {"tools": [listed("a")], "nextCursor": "more"}
    server.script(pages={"": first, "more": {"tools": odd, "nextCursor": "more"}})
    async with server.open() as bench:
        tools, notices = await turn(bench)
        assert (await bench.calls(call("shop__untyped")))[0].isdigit()
    assert tools == ["a", "bare", "untyped"]
    assert [notice.partition(" of MCP")[0] for notice in notices] == ["the tool list", "a tool"]


@pytest.mark.slow
async def test_a_server_may_be_called_mcp(server):
    server.script(listed("read"))
    async with server.open("mcp") as bench:
        await bench.calls()
        [name] = [name for name in bench.request.tools if name.startswith("mcp_read")]
        assert (await bench.calls(call(name)))[0].isdigit()


IMAGE = {"type": "image", "data": "cGl4ZWw", "mimeType": "image/bmp"}
LINK = {"type": "resource_link", "uri": "db://a", "name": "A", "mimeType": "text/csv", "size": 7}
BLOB = {"uri": "file:///x/a.csv", "mimeType": "text/csv", "blob": "YSxi"}
RESULTS = [
    ([text("Found 2.")], {"ids": [4, 5]}, 'Found 2.\n{"ids":[4,5]}'),
    ([text('{ "b": 2, "a": 1 }')], {"a": 1, "b": 2}, '{ "b": 2, "a": 1 }'),
    ([text("Here:"), text('{"a": 1}')], {"a": 1}, 'Here:\n{"a": 1}'),
    ([text("hello")], {"content": "hello"}, "hello"),
    ([text("1"), text("2")], {"result": [1, 2]}, "1\n2"),
    ([], {"ids": []}, '{"ids":[]}'),
    (None, [1], "[1]"),
    ([IMAGE], {"content": [IMAGE]}, "(attached: image/bmp) 5 bytes, not shown"),
    ([IMAGE], {"width": 1}, '{"width":1}\n(attached: image/bmp) 5 bytes, not shown'),
    ([{**IMAGE, "type": "audio", "size": "5 B"}], None, "(attached: image/bmp) 5 bytes, not shown"),
    ([{**text("a"), "data": {"rows": 1}}], None, "a"),
    ([LINK], None, "A: db://a (text/csv, 7 bytes)"),
    ([{"type": "resource", "resource": BLOB}], None, "(attached: a.csv) text/csv, 3 bytes:\na,b"),
    ([{"type": "resource", "resource": {"uri": "db://a", "text": "row"}}], None, "row"),
    ([text("a"), {"type": "new"}], None, 'a\n(content that could not be read: {"type":"new"})'),
]


async def test_no_part_of_a_result_is_dropped_or_doubled(server):
    results = [{"content": content, "structuredContent": data} for content, data, _ in RESULTS]
    async with server.open() as bench:
        told = await bench.calls(*(call("shop__read", result=result) for result in results))
        assert told == [words for *_, words in RESULTS]
        [told] = await bench.calls(call("shop__read", result={"content": [], "isError": True}))
    assert ("gave no reason" in told, bench.finished[0].status) == (True, "failed")


async def test_a_result_may_have_fields_of_the_servers_own(server):
    results = [{"content": [text("a")], "resultType": "matrix"}, {"rows": [1], "isError": False}]
    async with server.open() as bench:
        told = await bench.calls(*(call("shop__read", result=result) for result in results))
    assert told == ["a", '{"rows":[1]}']


@pytest.mark.slow
async def test_an_interrupt_cancels_a_task(server):
    slow = listed("slow", execution={"taskSupport": "required"})
    server.script(slow, faults={"tasks/result": "hang"})
    async with server.open() as bench:
        bench.model.script(call("shop__slow"))
        busy = await bench.host.session("s").start("Go")
        await wait_until(lambda: server.heard("tasks/result"))
        await busy.interrupt()
        await wait_until(lambda: server.heard("tasks/cancel"))
    assert server.heard("tasks/cancel")[0]["params"]["taskId"] == "t1"


@pytest.mark.parametrize("change", ["script", "folder", "variable"])
@pytest.mark.slow
async def test_an_outdated_server_is_replaced(server, tmp_path, monkeypatch, change):
    (folder := tmp_path / "cwd").mkdir()
    async with server.open(cwd=str(folder)) as bench:
        [before] = await bench.calls(call("shop__read"))
        assert await bench.calls(call("shop__read")) == [before]
        server.script(listed("new"))
        if change == "script":
            server.program.write_text(server.program.read_text() + "\n")
        elif change == "folder":
            folder.rename(tmp_path / "old")
            folder.mkdir()
        else:
            monkeypatch.setenv("TZ", "Asia/Tokyo")
        [after] = await bench.calls(call("shop__new"))
        assert [psutil.pid_exists(int(pid)) for pid in (before, after)] == [False, True]


@pytest.mark.slow
async def test_an_outdated_server_is_kept_while_it_runs_a_call(server):
    server.script(faults={"tools/call": "hang"})
    async with server.open() as bench:
        bench.model.script(call("shop__read"))
        busy = await bench.host.session("s").start("Go")
        await wait_until(lambda: server.heard("tools/call"))
        server.program.write_text(server.program.read_text() + "\n")
        await turn(bench)
        assert len(server.heard("initialize")) == 1
        await busy.interrupt()
        await turn(bench)
        assert len(server.heard("initialize")) == 2


@pytest.mark.parametrize("has_called", [True, False])
@pytest.mark.slow
async def test_an_outdated_server_is_kept_between_the_calls_of_a_turn(server, has_called):
    gate, read = Gate(), call("shop__read")
    async with server.open() as bench:
        [before] = await bench.calls(read)
        bench.model.script(*[read] * has_called, wait(gate), say("ok"))
        busy = await bench.host.session("s").start("Go")
        await gate.reached()
        server.program.write_text(server.program.read_text() + "\n")
        assert (await bench.calls(read) == [before]) == has_called
        await busy.interrupt()
        assert await bench.calls(read) != [before]


@pytest.mark.parametrize("transport", ["streamable-http", "sse"])
@pytest.mark.parametrize(
    ("name", "value"), [("SSL_CERT_FILE", "/no/such.pem"), ("ALL_PROXY", "ftp://127.0.0.1:1")]
)
async def test_a_variable_that_cannot_work_is_named(monkeypatch, transport, name, value):
    for other in ("no_proxy", "https_proxy", "all_proxy"):
        monkeypatch.delenv(other, raising=False)
        monkeypatch.delenv(other.upper(), raising=False)
    monkeypatch.setenv(name, value)
    monkeypatch.setenv("NO_PROXY", "http://127.0.0.1")
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"https://127.0.0.1:{ours.getsockname()[1]}/mcp"
        async with open_bench(
            mcp={"servers": {"shop": {"url": url, "transport": transport}}}
        ) as bench:
            with pytest.raises(ConfigError, match=f"MCP server shop.*{name}"):
                await bench.calls()


@pytest.mark.parametrize(
    ("pattern", "name", "matches"),
    [
        ("my.shop__*", "my_shop__read_12ab34", True),
        ("shop__write.file", "shop__write_file_12ab34", True),
        ("mcp__*", "mcp_read_12ab34", True),
        ("shop__read", "shop__read_facade", False),
    ],
)
def test_a_rule_holds_for_a_name_that_was_rewritten(pattern, name, matches):
    policy = load_config({"tools": {"deny": [pattern]}}).agent().tool_policy
    assert bool(policy.refusal(name)) == matches


@pytest.mark.parametrize("name", ["mcp__my-book__do-it", "mcp__my_book__do_it"])
def test_a_rule_holds_for_either_spelling_of_a_runtimes_own_server(name):
    def refuses(pattern):
        return bool(load_config({"tools": {"deny": [pattern]}}).agent().tool_policy.refusal(name))

    patterns = ["mcp__my-book__*", "mcp__my_book__do-[a-z]t", "mcp__my-shop__*"]
    assert list(map(refuses, patterns)) == [True, True, False]
