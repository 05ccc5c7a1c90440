"""The host reads a schema as its specification says, and checks values against it."""

import json
import subprocess
import sys
import threading

import pytest

import programs
from embedded.support import only, streamed
from harness_host import events
from harness_host.errors import InputError, InvalidOutputError
from harness_host.testing import call, say
from harness_host.tools._patterns import matches
from harness_host.tools._validation import check_schema, validate, validator_of
from harness_protocol.plan._merging import merge
from json_schemas.samples import DRAFT, HUGE, INVALID, SAMPLES, TEXT, record, ref, tool_of, tools_of
from tools.support import open_bench

pytestmark = pytest.mark.anyio

PATTERNS = [
    ("b", "abc", "ac"),
    ("^a$", "a", "a\n"),
    (r"^\d$", "7", "\u0667"),
    (r"^\w$", "_", "é"),
    (r"^\W$", "é", "e"),
    (r"a\b", "aé", "ab"),
    (r"^\s$", "\ufeff", "\x1c"),
    (r"^[^\S]$", "\xa0", "\x85"),
    ("^.$", "😀", "\r"),
    ("^[$.]+$", "$.", "a"),
    (r"^\p{L}+$", "Zoë日本", "Zo3"),
    (r"^[\p{Lu}\d]\P{N}$", "Äx", "Ä٧"),
    (r"^\p{Script=Greek}+$", "αβγ", "abc"),
    (r"^\p{Emoji_Presentation}$", "😀", "x"),
    (r"^(?<$x>[ab])\k<$x>$", "aa", "ab"),
    (r"^(a)?\1b$", "b", "ab"),
    (r"^\u{1F600}\uD83D\uDE00\u00e9\x41$", "😀😀éA", "😀"),
    (r"^\cJ$", "\n", "cJ"),
    ("^[^]$", "\n", ""),
    ("^a|[]", "a", "[]"),
    (r"^[\w-.]+$", "a-.", "a,"),
    ("^[[a&&|~-]+$", "[&|-", "b"),
    (r"(?<=\$)\d(?!%)", "$5", "$5%"),
    ("(?<=^|(a|b)-)x", "a-x", "c-x"),
    ("(?<!^|ab)x", "bx", "abx"),
    (r"^\/\-$", "/-", "/"),
    ("(?<=a+)b", "aab", "b"),
    (r"^\1(a)\k<x>(?<x>b)$", "ab", "aab"),
    ("^a{e}$", "a{e}", "b"),
]
PYDANTIC_PATTERNS = [
    (r"^\pL\z", "é", "1"),
    (r"(?i)^(?P<x>a)(?P=x)\Z", "aA", "ab"),
    (r"(?s)\Aa.b", "a\nb", "ba\nb"),
    (r"^\w+\b$", "Zoë", "Zoë!"),
    (r"^[\w.]+$", "日本.", "日 本"),
    ("(?i)^é$", "É", "e"),
    (r"(?u)^\w$", "é", "-"),
    (r"^\[[^]]+\]$", "[ab]", "[a]]"),
    ("^[^][]+$", "ab", "a["),
    ("^(?s:.).$", "\na", "a\n"),
    ("(?i)(?m)^a$", "A\nb", "ab"),
    (r"^[[:alpha:]]\x{41}$", "bA", "1A"),
]


@pytest.mark.parametrize("name", {**SAMPLES, **HUGE})
def test_a_schema_accepts_what_its_specification_says(name):
    schema, valid, invalid = {**SAMPLES, **HUGE}[name]
    for value in valid:
        validate(value, schema)
    for value in invalid:
        with pytest.raises(ValueError, match=r" - at `\$"):
            validate(value, schema)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("root", "pattern", "good", "bad"),
    [({"$schema": DRAFT[7]}, *row) for row in PATTERNS] + [({}, *row) for row in PYDANTIC_PATTERNS],
)
def test_a_pattern_is_read_as_its_writer_meant_it(root, pattern, good, bad):
    validate(good, {**root, "pattern": pattern})
    with pytest.raises(ValueError, match="does not match") as refusal:
        validate(bad, {**root, "pattern": pattern})
    assert repr(pattern) in str(refusal.value)
    for closing in ("additionalProperties", "unevaluatedProperties"):
        names = {"patternProperties": {pattern: TEXT}, closing: False}
        names |= {"$schema": DRAFT[2020]} if root else {}
        values = ({good: "x"}, {good: 1}, {bad: "x"})
        assert list(map(validator_of(names).is_valid, values)) == [True, False, False]


@pytest.mark.parametrize(
    ("part", "allowed"),
    [
        ({"allOf": [ref("a")]}, True),
        ({"anyOf": [{}, ref("a")]}, True),
        ({"oneOf": [{}, {**ref("a"), "required": ["b"]}]}, False),
        ({"not": {"not": ref("a")}}, False),
        ({"if": ref("a")}, True),
        ({"if": {}, "then": ref("a")}, True),
        ({"if": {}, "else": ref("a")}, False),
        ({"if": False, "else": ref("a")}, True),
        ({"dependentSchemas": {"Ä": ref("a")}}, True),
        ({"dependentSchemas": {"b": ref("a")}}, False),
        ({"allOf": [{"unevaluatedProperties": True}]}, True),
    ],
)
def test_a_member_is_evaluated_only_by_a_part_that_applies(part, allowed):
    capitals = {"patternProperties": {r"^\p{Lu}": True}}
    schema = {**part, "unevaluatedProperties": False, "$defs": {"a": capitals}}
    assert validator_of(schema).is_valid({"Ä": 1}) == allowed


@pytest.mark.slow
async def test_a_pattern_that_backtracks_without_end_costs_only_its_call(monkeypatch):
    threads = set()

    def spy(*arguments):
        threads.add(threading.current_thread())
        return matches(*arguments)

    monkeypatch.setattr("harness_host.tools._keywords.matches", spy)
    schema, endless = record(v={"pattern": "^(a|a)*$"}), {"v": "a" * 60 + "!"}
    async with open_bench(tool_of("t", schema)) as bench:
        refused, fine = await bench.calls(call("t", endless), call("t", v="a"))
        assert ("takes too long" in refused, fine) == (True, "ran")
        bench.model.script(say(json.dumps(endless)))
        with pytest.raises(InvalidOutputError, match="takes too long"):
            await bench.host.run("Go", output=schema)
    assert threading.current_thread() not in threads


@pytest.mark.natives
def test_javascript_agrees_with_the_table_of_patterns():
    script = """
    const compile = p => { try { return new RegExp(p, "u") } catch { return new RegExp(p) } };
    const rows = JSON.parse(process.argv[1]);
    console.log(JSON.stringify(rows.map(([p, ...texts]) => texts.map(t => compile(p).test(t)))));
    """
    said = subprocess.check_output([programs.NODE, "-e", script, json.dumps(PATTERNS)])
    assert json.loads(said) == [[True, False]] * len(PATTERNS)


@pytest.mark.parametrize(
    "pattern", ["(", "[z-a]", r"\p{Nonsense}", r"\k<none>", "a\\", "(a{999}){999}"]
)
def test_a_pattern_that_cannot_be_checked_is_named(pattern):
    with pytest.raises(ValueError, match="cannot be checked"):
        check_schema({"pattern": pattern})


async def test_a_call_is_checked_against_the_original_schema():
    ran = []
    chosen = {name: SAMPLES[name] for name in ("root_one_of", "unanchored", "required_true")}
    async with open_bench(*tools_of(chosen, ran)) as bench:
        steps = [call(n, **v) for n, s in chosen.items() for v in (s.valid[0], s.invalid[0])]
        results = await bench.calls(*steps)
    assert ran == [(name, sample.valid[0]) for name, sample in chosen.items()]
    assert all("Invalid arguments" in text for text in results[1::2])


@pytest.mark.parametrize("hidden", [False, True], ids=["offered", "behind a search"])
async def test_an_invalid_schema_costs_only_its_own_tool(hidden):
    ran = []
    broken = [tool_of(name, schema, ran) for name, (schema, _) in INVALID.items()]
    tools = {"toolSearch": True} if hidden else {}
    async with open_bench(*broken, tool_of("fine", True, ran), tools=tools) as bench:
        steps = (
            call("tool_call", id="fine"),
            call("tool_call", id="circle"),
            call("tool_search", query=""),
        )
        bench.model.script(*(steps if hidden else [call("fine")]), say("ok"))
        seen, result = await streamed(bench.host)
    assert (result.text, ran) == ("ok", [("fine", {})])
    assert "circle" not in [
        *bench.model.requests[0].tools,
        bench.model.requests[-1].tool_results[-1],
    ]
    notices = [notice.message for notice in only(events.Notice, seen)]
    for notice, (name, (_, reason)) in zip(notices, INVALID.items(), strict=True):
        assert notice.startswith(f"tool {name} is not offered: ")
        assert reason in notice


async def test_a_search_lists_the_arguments_behind_a_reference():
    tools = tools_of({name: SAMPLES[name] for name in ("root_ref", "required_true")})
    async with open_bench(*tools, tools={"toolSearch": True}) as bench:
        [found] = await bench.calls(call("tool_search", query=""))
    assert found == "required_true(a, b?): A tool.\nroot_ref(a): A tool."


async def test_an_invalid_output_schema_is_refused_with_its_reason():
    async with open_bench() as bench:
        for name in ("unknown_type", "remote_ref", "circle", "broken_pattern"):
            with pytest.raises(InputError) as refusal:
                await bench.host.run("Hello", output=INVALID[name][0])
            assert INVALID[name][1] in str(refusal.value)
    assert not bench.model.requests


async def test_a_tool_name_that_gemini_refuses_is_changed_and_changed_back():
    ran = []
    tools = [tool_of(name, record(a=TEXT), ran) for name in ("1pass__get", "2" * 64)]
    async with open_bench(
        *tools, api="openai-completions", agent={"model": "local/gemini-3"}
    ) as bench:
        await bench.calls(call("_1pass__get", a="x"))
    assert ran == [("1pass__get", {"a": "x"})]
    assert all(name[0] not in "12" and len(name) <= 64 for name in bench.request.tools)


@pytest.mark.slow
async def test_a_big_schema_is_read_off_the_event_loop(monkeypatch, anyio_backend_name):
    threads = set()

    def spy(*arguments):
        threads.add(threading.current_thread())
        return merge(*arguments)

    monkeypatch.setattr("harness_protocol.plan._schemas.merge", spy)
    monkeypatch.setattr("harness_protocol.plan._simplify.merge", spy)
    schema = record(**{f"{anyio_backend_name}{n}": TEXT for n in range(1000)})  # In no cache yet.
    async with open_bench(tool_of("big", schema)) as bench:
        bench.model.script(say("{}"))
        await bench.host.run("Go", output={**schema, "required": []})
    assert threads
    assert threading.current_thread() not in threads


@pytest.mark.slow
def test_a_turn_without_tools_imports_nothing_about_schemas(workspace):
    script = f"""
import sys, anyio
from harness_host import Host
from harness_host.testing import ScriptedModel, say

async def main():
    with ScriptedModel(say("ok")) as model:
        async with Host(model.config("codex", {programs.codex()!r})) as host:
            await host.run("Hello")

anyio.run(main)
print(*sorted(m for m in sys.modules if m.startswith(("jsonschema", "harness_protocol.plan."))))
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=workspace, text=True)
    assert loaded.split() == ["harness_protocol.plan._plan", "harness_protocol.plan._repair"]
