"""Tool schemas and output schemas on the real programs, held to the providers' rules."""

import json
from dataclasses import dataclass, field
from typing import Any

import pytest

import programs
from acp_agents.real import claude_acp_config, codex_acp_config, gemini_config, opencode_config
from embedded.support import APIS
from harness_host import Host
from harness_host.errors import InvalidOutputError
from harness_host.testing import ScriptedModel, call, say, together
from harness_host.tools._validation import validator_of
from json_schemas import rules
from json_schemas.samples import (
    HUGE,
    SAMPLES,
    TEXT,
    TREE,
    WHOLE,
    Cat,
    Dog,
    Home,
    record,
    ref,
    tool_of,
    tools_of,
)
from wire.support import Strings

pytestmark = pytest.mark.anyio

natives, slow = pytest.mark.natives, pytest.mark.slow


def embedded(api):
    return lambda model: model.config("embedded", api=api)


def codex(release, name=None):
    return lambda model: model.config("codex", programs.codex(release), model=name)


def claude(model):
    return model.config("claude-cli", programs.claude())


CODEX = [
    pytest.param(codex("extra"), id="codex", marks=slow),
    pytest.param(codex("0.125.0"), id="codex 0.125.0", marks=natives),
    pytest.param(codex("newest"), id="codex newest", marks=natives),
]
CODE_MODE = pytest.param(codex("newest", "gpt-6-sol"), id="codex code mode", marks=natives)
RUNTIMES = [
    *(pytest.param(embedded(api), id=api, marks=slow) for api in APIS),
    *CODEX,
    CODE_MODE,
    pytest.param(claude, id="claude-cli", marks=natives),
    pytest.param(opencode_config, id="opencode", marks=natives),
    pytest.param(gemini_config, id="gemini", marks=natives),
    pytest.param(codex_acp_config, id="codex-acp", marks=natives),
    pytest.param(claude_acp_config, id="claude-acp", marks=natives),
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@dataclass
class Tally:
    counts: dict[str, int]
    notes: list[str] = field(default_factory=list)


OPTIONAL = {
    "properties": {
        "title": {**TEXT, "minLength": 1},
        "note": {**TEXT, "default": "none"},
        "due": {"type": ["string", "null"]},
        "owner": {"properties": {"name": TEXT, "age": WHOLE}, "required": ["name"]},
    },
    "required": ["title"],
}
# Each has an output, an answer in strict form if OpenAI can enforce one, and the value.
OUTPUTS = [
    (
        OPTIONAL,
        {"title": "a", "note": None, "due": None, "owner": {"name": "b", "age": None}},
        {"title": "a", "due": None, "owner": {"name": "b"}},
    ),
    (
        {**ref("t"), "$defs": {"t": TREE}},
        {"n": None, "kids": [{"n": 1, "kids": None}]},
        {"kids": [{"n": 1}]},
    ),
    (
        record(pet={"oneOf": [Cat.model_json_schema(), record(bark=TEXT)]}),
        {"pet": {"kind": "cat", "lives": None}},
        {"pet": {"kind": "cat"}},
    ),
    (SAMPLES["root_one_of"].schema, None, {"kind": "dog", "bark": "x"}),
    (SAMPLES["pattern_names"].schema, None, {"v": {"Ä": 1}}),
    ({"type": "array", "items": WHOLE}, None, [1]),
    (True, None, "anything"),
    (Dog, {"kind": "dog", "friends": []}, Dog(kind="dog")),
    (Tally, None, Tally({"a": 1})),
    (Home, None, Home(pet=Cat(kind="cat"), place=(1, "x"))),
    (list[int | str], None, [1, "a"]),
    (dict[str, Any], None, {"a": [None]}),
]


def as_json(value):
    return json.dumps(value, default=lambda v: list(v) if isinstance(v, set) else vars(v))


@pytest.mark.parametrize("config", RUNTIMES)
async def test_every_schema_can_be_offered_and_called(config, workspace):
    ran, samples = [], SAMPLES | {name: HUGE[name] for name in ("doubling", "deep")}
    calls = [(name, sample.valid[0]) for name, sample in samples.items()]
    with ScriptedModel(together(*(call(*one) for one in calls)), say("ok")) as model:
        async with Host(config(model), workspace=workspace, approve=lambda _: True) as host:
            await host.run("Go", tools=tools_of(samples, ran), timeout=100)
    assert dict(ran) == dict(calls)
    ours = model.requests[0].tools.items()
    rules.check_tools(model.requests[0].api, (s for n, s in ours if n.endswith(tuple(samples))))


@pytest.mark.parametrize("config", CODEX)
async def test_codex_shows_its_model_a_schema_that_allows_the_valid_calls(config, workspace):
    with ScriptedModel(say("ok")) as model:
        async with Host(config(model), workspace=workspace) as host:
            await host.run("Go", tools=tools_of(SAMPLES))
    shown = model.requests[0].tools
    refused = [
        (name, value)
        for name, sample in SAMPLES.items()
        for value in sample.valid
        if not validator_of(shown[name]).is_valid(value)
    ]
    assert refused == []
    assert "b+" in shown["unanchored"]["properties"]["v"]["description"]


@pytest.mark.parametrize("config", [*CODEX, CODE_MODE])
async def test_codex_tells_its_model_all_of_a_big_schema_and_of_a_union(config, workspace):
    big = record(**{f"p{n}": {**TEXT, "description": f"Note {n}. " * 20} for n in range(40)})
    tools = [tool_of("big", big), tool_of("pet", SAMPLES["root_one_of"].schema)]
    with ScriptedModel(say("ok")) as model:
        async with Host(config(model), workspace=workspace) as host:
            await host.run("Go", tools=tools)
    sent = json.dumps(model.requests[0].body)
    assert ("Note 39." in sent, "Use one of these forms" in sent) == (True, True)


@pytest.mark.parametrize("config", RUNTIMES)
async def test_every_output_reaches_the_caller_as_it_was_asked_for(config, workspace):
    def provider(request):
        form = rules.check_format(request)
        if form and "strict" in form:
            assert form["strict"] == (strict is not None)
        answer = as_json(strict if form and form.get("strict") else value)
        if form:
            assert validator_of(form["schema"]).is_valid(json.loads(answer))
        else:
            assert "this schema" in request.instructions + request.prompt
        return say(answer)

    with ScriptedModel(default=provider) as model:
        async with Host(config(model), workspace=workspace) as host:
            for output, strict, value in OUTPUTS:  # noqa: B007
                assert (await host.session("s").run("Go", output=output)).output == value


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        ({"title": None}, "title"),
        ({"title": "", "note": None}, "title"),
        ({"title": "a", "owner": {"name": None}}, "owner.name"),
    ],
)
async def test_only_the_null_of_an_optional_member_is_forgiven(answer, problem):
    with ScriptedModel(say(json.dumps(answer))) as model:
        async with Host(model.config("embedded")) as host:
            with pytest.raises(InvalidOutputError, match=problem):
                await host.run("Go", output=OPTIONAL)


async def test_a_null_leaves_a_field_at_its_default_and_a_choice_with_one_member():
    either = {"type": ["string", "null"]}
    choice = {
        "properties": {"a": either, "b": either},
        "oneOf": [{"required": ["a"]}, {"required": ["b"]}],
    }
    with ScriptedModel(say('{"counts": {}, "notes": null}'), say('{"a": null, "b": "x"}')) as model:
        async with Host(model.config("embedded")) as host:
            assert (await host.run("Go", output=Tally)).output == Tally({})
            assert (await host.run("Go", output=choice)).output == {"b": "x"}


@slow
async def test_a_stdio_harness_gets_the_output_schema_as_written(workspace):
    strings = Strings(workspace)
    config = strings.config({"outputSchema": True, "hostTools": True})
    tools = tools_of({"pet": SAMPLES["root_one_of"]})
    async with Host(config, workspace=workspace, tools=tools) as host:
        result = await host.run("""answer('{"title": "a", "note": null}')""", output=OPTIONAL)
    [attempt] = strings.params("turn/run")
    assert (result.output, attempt["outputSchema"]) == ({"title": "a"}, OPTIONAL)
    rules.check_tool(attempt["tools"][0]["inputSchema"])


@natives
@pytest.mark.parametrize(
    ("api", "name"),
    [("openai-responses", "m"), ("anthropic-messages", "m"), ("openai-completions", "gemini-3")],
)
async def test_the_reference_servers_tools_are_all_offered(api, name, workspace, caplog):
    commands = {
        "everything": programs.mcp_server("everything"),
        "files": [*programs.mcp_server("filesystem"), str(workspace)],
    }
    servers = {
        key: {"command": command[0], "args": command[1:]} for key, command in commands.items()
    }
    steps = call("everything__get-sum", a=1, b=2.0), call("everything__get-sum", a="1"), say("ok")
    with ScriptedModel(*steps) as model:
        config = {**model.config("embedded", api=api, model=name), "mcp": {"servers": servers}}
        async with Host(config, workspace=workspace) as host:
            await host.run("Go")
    request = model.requests[-1]
    theirs = [schema for tool, schema in request.tools.items() if "__" in tool]
    assert len(theirs) > 20
    assert "not offered" not in caplog.text
    rules.check_tools(api, theirs, is_gemini=name != "m")
    assert "is 3" in request.tool_results[0]
    assert "Invalid arguments" in request.tool_results[1]
