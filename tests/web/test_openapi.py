"""The OpenAPI document, and schemathesis against a server that it describes."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import asynccontextmanager
from typing import get_args

import anyio
import pytest
from jsonschema import Draft202012Validator

import programs
from durable.support import refund_tool
from harness_host import DEFER, Host
from harness_host.http import _paths as paths
from harness_host.http import app
from harness_host.http._openapi import document_at
from harness_host.http._routes import ROUTES
from harness_host.server._remote_messages import REMOTE_METHODS
from harness_host.testing import ScriptedModel, call, say
from harness_protocol.events import AnyEvent
from web.support import ON_ASYNCIO, Client, by_token, listening

pytestmark = ON_ASYNCIO

SCHEMATHESIS = programs.NATIVES / "schemathesis" / "bin"
# To search further by hand, set these variables.
SEED, EXAMPLES = os.environ.get("PYTEST_SEED", "19"), os.environ.get("PYTEST_EXAMPLES", "10")


def references_in(node):
    if isinstance(node, dict) and "$ref" in node:
        yield node["$ref"]
    if isinstance(node, dict | list):
        for each in node.values() if isinstance(node, dict) else node:
            yield from references_in(each)


async def test_the_document_has_every_method_and_event_and_no_broken_reference():
    document = document_at("")
    # A stream waits for a turn's end with keep-alives, which a plain response could not send.
    assert set(REMOTE_METHODS) - {route.method for route in ROUTES} == {"turn/wait"}
    names = [each["operationId"] for path in document["paths"].values() for each in path.values()]
    assert len(set(names)) == len(ROUTES) + 2
    schemas = document["components"]["schemas"]
    events = {each["$ref"].rpartition("/")[2] for each in schemas["AnyEvent"]["anyOf"]}
    assert events == {event.__name__ for event in get_args(AnyEvent)}
    used = set(references_in(document))
    parts = ("schemas", "responses")
    defined = {
        f"#/components/{part}/{name}" for part in parts for name in document["components"][part]
    }
    assert used == defined
    for schema in schemas.values():
        Draft202012Validator.check_schema(schema)


async def test_the_other_schemas_need_no_extra_and_the_app_says_which_it_needs():
    code = """import sys; sys.modules["starlette"] = None
from harness_host.schemas import generate
print(*generate())
import harness_host.http"""
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ran.stdout.split() == ["harness-protocol-1.json", "serve-1.json", "config.json"]
    assert ran.stderr.endswith("pip install 'harness-host[http]'\n")


@pytest.mark.natives
async def test_the_document_is_valid_against_the_schema_of_openapi_3_1():
    code = """import json, sys
from schemathesis.specs.openapi.definitions import OPENAPI_31_VALIDATOR as validator
print([validator.is_valid(document) for document in json.load(sys.stdin)])"""
    documents = json.dumps([document_at("/agent"), document_at("") | {"path": {}}])
    python = programs.installed(SCHEMATHESIS / "python")
    assert subprocess.check_output([python, "-c", code], input=documents, text=True).strip() == (
        "[True, False]"
    )


@asynccontextmanager
async def on_codex(workspace, statuses):
    """A client of the app. `statuses` gets those of each route's responses, by name."""

    def reply(request):
        return [call("refund", order=7), say("Done.")] if request.prompt == "refund" else say("ok")

    async def recording(scope, receive, send):
        async def record(message):
            if message["type"] == "http.response.start":
                for route in ROUTES:
                    if route.verb == scope["method"] and paths.matches(route.path, segments):
                        statuses[route.name].add(message["status"])
            await send(message)

        segments = paths.segments_of(scope) if scope["type"] == "http" else []
        await inner(scope, receive, record)

    with ScriptedModel(default=reply) as model:
        config = model.config("codex", programs.codex())
        config["agents"]["list"] = [{"id": "main"}]
        host = Host(config, tools=[refund_tool([])], approve=DEFER, workspace=workspace)
        inner = app(host, authorize=by_token)
        async with host, anyio.create_task_group() as tasks:
            tasks.start_soon(host.work, 2)
            async with listening(recording) as url, Client(url) as http:
                yield http
            await host.aclose()


async def real_values(http):
    """Schemathesis's config, by which most of each route's requests get past the first checks."""
    ended, undone = await http.run("hello", "kept"), await http.run("hello", "rewound")
    asked = await http.read(await http.submit("refund", "asking"), until="approval_requested")
    choice = {"model": (await http.get("/v1/models")).json()["models"][0]["model"], "agent": "main"}
    in_body, in_query = ({f"{at}.{k}": v for k, v in choice.items()} for at in ("body", "query"))
    kept = {"path.session": "kept"}
    values = {
        **{route.name: {"path.id": ended} for route in ROUTES if "turns/{id}" in route.path},
        "submitTurn": {"body.prompt": "hello", **in_body},
        "answerRequest": {"path.id": asked[-1].data["id"]},
        "getSession": kept | in_query,
        "getTranscript": kept,
        "setModel": {"body.model": choice["model"]},
        "compactSession": kept | in_body,
        "forkSession": kept | {"body.at": ended},
        "rewindSession": {"path.session": "rewound", "body.turnId": undone},
        "deleteSession": kept,
        "search": {"query.words": "hello"},
    }
    lines = []
    for name, parameters in values.items():
        lines += ["[[operations]]", f'include-operation-id = "{name}"', "[operations.parameters]"]
        for n, (parameter, value) in enumerate(parameters.items()):
            often = f'{{dictionary = "{name}-{n}", probability = 0.8}}'
            # Two real values would seldom meet by chance, and other routes try odd keys.
            is_fixed = name in ("forkSession", "rewindSession") and parameter == "path.session"
            lines.append(f'"{parameter}" = {json.dumps(value) if is_fixed else often}')
        for n, value in enumerate(parameters.values()):
            lines += [f"[dictionaries.{name}-{n}]", f"values = [{json.dumps(value)}]"]
    return "\n".join(lines)


@pytest.mark.natives
@pytest.mark.timeout(900)
async def test_schemathesis_finds_no_500_and_no_violation_of_the_document(home, workspace):
    statuses = defaultdict(set)
    async with on_codex(workspace, statuses) as http:
        (home / "schemathesis.toml").write_text(await real_values(http))
        statuses.clear()
        command = [programs.installed(SCHEMATHESIS / "schemathesis"), "run", "--no-color"]
        command += [f"{http.base_url}/openapi.json", "--header", "Authorization: Bearer root"]
        command += ["--seed", SEED, "--max-examples", EXAMPLES, "--generation-database", "none"]
        command += ["--request-timeout", "120", "--suppress-health-check", "all", "--checks", "all"]
        # No schema can say which agents and ids exist. And a deleted session reads as a new one.
        command += ["--exclude-checks", "positive_data_acceptance,use_after_free"]
        # The routes that take the real ids away come last.
        last = "^(prune|deleteSession|resetSession)$"
        for some in (
            ["--exclude-operation-id-regex", last],
            ["--include-operation-id-regex", last, "--phases", "coverage,fuzzing"],
        ):
            ran = await anyio.run_process([*command, *some], cwd=home, check=False)
            assert ran.returncode == 0, (ran.stdout + ran.stderr).decode()
            print(ran.stdout.decode())
    assert [route.name for route in ROUTES if min(statuses[route.name]) >= 300] == []
    assert max(map(max, statuses.values())) < 500
