import copy
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness_protocol import MAX_NESTING, Entry, Route, Tool, ToolCall
from harness_protocol.plan import build_plan, normalize_schema, repair_history, repair_policy
from odd_values import nested

CASES = json.loads((Path(__file__).parents[1] / "cases/tool_schema.json").read_text())
OPENAI = Route(provider="openai", model="gpt-5.5", api="openai-responses")
CLAUDE = Route(provider="anthropic", model="claude-opus-4-8", api="anthropic-messages")
GEMINI = Route(provider="gateway", model="google/gemini-3-pro", base_url="http://127.0.0.1")
MISTRAL = Route(provider="local", model="devstral", api="openai-completions")


def planned(route, *schemas):
    tools = [
        Tool(name=f"t{n}", description="", input_schema=s, run=None) for n, s in enumerate(schemas)
    ]
    return build_plan(route, harness="embedded", context_tokens=1000, tools=tools)


@pytest.mark.parametrize("dialect", ["openai", "gemini"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_schemas_are_normalised_on_a_copy(case, dialect):
    schema = copy.deepcopy(case["schema"])
    assert normalize_schema(schema, dialect)[0] == case["expect"][dialect]
    assert schema == case["schema"]


def test_the_route_decides_the_dialect():
    dialects = [planned(route)[0].schema_dialect for route in (OPENAI, CLAUDE, GEMINI)]
    assert dialects == ["openai", "plain", "gemini"]


def test_what_a_schema_loses_is_a_diagnostic():
    plan, specs = planned(
        GEMINI, {"type": "array"}, {"default": object()}, {"properties": {"a": {"pattern": "x"}}}
    )
    assert [spec.name for spec in specs] == ["t2"]
    assert [line.split()[1] for line in plan.diagnostics] == ["t0", "t1", "t2:"]
    assert "pattern" in plan.diagnostics[-1]


def test_only_a_closed_schema_without_options_is_strict():
    closed = {"properties": {"a": {"type": "string"}}, "additionalProperties": False}
    _, specs = planned(OPENAI, {**closed, "required": ["a"]}, closed, {})
    assert [spec.strict for spec in specs] == [True, False, True]


@pytest.mark.parametrize("route", [OPENAI, GEMINI])
def test_every_array_is_sent_with_items(route):
    rows = {"type": "array", "items": {"type": "array"}}
    _, [spec] = planned(route, {"properties": {"rows": rows}})
    assert spec.input_schema["properties"]["rows"]["items"] == {"type": "array", "items": {}}


def test_a_recursive_schema_is_inlined_once():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    schema, notes = normalize_schema({**node, "$defs": {"node": node}}, "gemini")
    assert schema["properties"]["next"]["properties"] == {"next": {"type": "object"}}
    assert any("too deep" in note for note in notes)


@pytest.mark.parametrize("route", [OPENAI, GEMINI])
@pytest.mark.parametrize("odd", [{"anyOf": 5}, {"allOf": None}, {"type": "object", "required": 1}])
def test_one_malformed_schema_does_not_spoil_the_plan(route, odd):
    broken = {"properties": {"a": {"additionalProperties": False, **odd}}, "required": ["a"]}
    _, specs = planned(route, {**broken, "additionalProperties": False}, {})
    assert specs[-1].name == "t1"


@pytest.mark.parametrize("route", [OPENAI, CLAUDE, GEMINI])
@pytest.mark.parametrize("levels", [MAX_NESTING + 1, 5000])
def test_a_schema_that_nests_too_deeply_costs_only_its_own_tool(route, levels):
    plan, specs = planned(route, nested(levels), {})
    assert [spec.name for spec in specs] == ["t1"]
    assert plan.diagnostics == (
        "tool t0 is not offered: its schema nests more than 800 levels deep",
    )


def test_turns_alternate_only_where_the_api_demands_it():
    entries = [
        Entry("assistant", "a"),
        Entry("user", "b"),
        Entry("assistant", " "),
        Entry("user", "c"),
    ]
    assert [e.text for e in repair_history(entries, repair_policy(OPENAI))] == ["a", "b", "c"]
    opening, *rest = repair_history(entries, repair_policy(CLAUDE))
    assert (opening.role, [e.text for e in rest]) == ("user", ["a", "b\n\nc"])


def test_a_call_without_a_result_is_said_to_be_aborted():
    call = ToolCall("call_1", "docs.search")
    [entry] = repair_history([Entry("tool", call=call, status="unknown")], repair_policy(OPENAI))
    assert (entry.call, "aborted" in entry.text) == (ToolCall("call_1", "docs_search"), True)


@pytest.mark.parametrize(
    ("route", "pattern"),
    [(OPENAI, ".{1,64}"), (CLAUDE, "[A-Za-z0-9]+"), (MISTRAL, "[A-Za-z0-9]{9}")],
)
@settings(derandomize=True, max_examples=50, database=None, deadline=None)
@given(ids=st.lists(st.text(max_size=70) | st.just("call_0")))
def test_call_ids_are_valid_unique_and_stable(route, pattern, ids):
    entries = [Entry("user", "go"), *(Entry("tool", call=ToolCall(id, "t")) for id in ids)]
    policy = repair_policy(route)
    repaired = repair_history(entries, policy)
    given_ids = [entry.call.id for entry in repaired[1:]]
    assert len(set(given_ids)) == len(ids)
    assert all(re.fullmatch(pattern, id) for id in given_ids)
    assert repair_history(repaired, policy) == repaired
    assert repair_history(entries[:-1], policy) == repaired[:-1]
