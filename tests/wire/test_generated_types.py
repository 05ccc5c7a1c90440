"""The published schemas under the standard generators and Ajv, with no flags but the files."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import json5
import pydantic
import pytest

import programs
from harness_host.testing import ScriptedModel, call, say
from harness_protocol.stdio.schema import method_table, schema_dir
from manual.pages import Example, runs
from manual.shell import Shell, install_new_node
from wire.support import HERE, write_json
from wire.traffic import HARNESS, SERVE, real_traffic

pytestmark = pytest.mark.natives

FILES = [HARNESS, SERVE, "config.json", "script.json"]
PACKAGES = programs.NATIVES / "typescript" / "node_modules"
CONFIG = json5.loads((programs.ROOT / "tests" / "config" / "openclaw.json5").read_text())
SCRIPT = [{"think": "hm"}, {"call": "refund", "arguments": {"order": 7}}, {"say": "Hello"}]
EXAMPLE = programs.ROOT / "examples" / "serve_client.mts"

# Each line is wrong in one way.
MISTAKES = """\
const typo: serve.RunParams = { prompt: "hi", sesion: "s" };
const noPrompt: serve.RunParams = { session: "s" };
const badAccess: serve.RunParams = { prompt: "hi", access: "all" };
const badApproval: serve.MethodResults["approval/request"] = { approved: "yes" };
const mixed: serve.ClientMessage = { jsonrpc: "2.0", id: 1, method: "turn/run", params: { id: 1 } };
const hosts: serve.ClientMessage["method"] = "turn/event";
(e: serve.AnyEvent) => e.type === "text_detla";
(e: serve.AnyEvent): string => (e.type === "tool_started" ? e.text : "");
(m: serve.HostMessage) => m.method === "tool/call" && m.params.approval.tool;
(r: serve.TurnResult): string => r.diff;
const noItem: harness.HarnessEvent = { type: "message", text: "hi" };
const hostsEvent: harness.HarnessEvent = { type: "turn_started", turnId: "t" };
const badConfig: config.HarnessHostConfig = { tools: { deny: "exec" } };
const badStep: script.Script = [{ sya: "Hello" }];
""".splitlines()
NARROWING = """\
(m: serve.HostMessage): string => (m.method === "tool/call" ? m.params.call.itemId : "");
(e: serve.AnyEvent): number => (e.type === "turn_ended" ? e.result.attempts.length : 0);
(m: harness.HostMessage): number => (m.method === "turn/run" ? m.params.tools.length : 0);
""".splitlines()


@pytest.fixture
def traffic(puppet, home):
    return real_traffic(puppet, home)


@pytest.fixture
def project(workspace):
    """A folder in which the npm packages are installed."""
    (workspace / "node_modules").symlink_to(programs.installed(PACKAGES))
    return workspace


def document(file):
    return json.loads((schema_dir() / file).read_text())


def stem(file):
    return re.match(r"\w+", file)[0]


def node(folder, *argv, **options):
    program = programs.installed(programs.NATIVES / "node" / "bin" / "node")
    return subprocess.run([program, *argv], cwd=folder, capture_output=True, text=True, **options)


def generate_typescript(project, file, release="typescript"):
    output = project / file.replace(".json", ".d.ts")
    command = programs.from_npm(release, "json2ts")
    done = node(project, command, "-i", schema_dir() / file, "-o", output)
    assert (done.returncode, done.stderr) == (0, "")
    return output.read_text()


def compile_typescript(project, name):
    flags = ["--strict", "--module", "nodenext", "--types", "node"]
    return node(project, programs.from_npm("typescript", "tsc"), *flags, name)


def generate_python(folder, file, monkeypatch):
    path = folder / f"{stem(file)}_models.py"
    command = programs.installed(Path(sys.executable).with_name("datamodel-codegen"))
    argv = [command, "--input", schema_dir() / file, "--output", path]
    subprocess.run(argv, check=True, capture_output=True)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    monkeypatch.setitem(sys.modules, path.stem, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module, set(re.findall(r"(?m)^class (\w+)", path.read_text()))


def result_type(sent):
    return method_table(document(sent.file))[sent.reply_to]["result"]["$ref"].rpartition("/")[2]


def test_strict_ajv_accepts_real_messages_and_refuses_wrong_ones(traffic, project):
    good = [("config.json", "", CONFIG), ("script.json", "", SCRIPT)]
    for file, sender, message, reply_to in traffic:
        good += [(file, "", message), (file, f"#/$defs/{sender.title()}Message", message)]
        if reply_to:
            pointer = "#/$defs/MethodResults/properties/" + reply_to.replace("/", "~1")
            good.append((file, pointer, message["result"]))
    event = {"attemptId": "a", "event": {"type": "message", "itemId": 7, "text": ""}}
    bad = [
        ("config.json", "", {"tools": {"deny": "exec"}}),
        ("script.json", "", [{"sya": "Hello"}]),
        (HARNESS, "", {"jsonrpc": "2.0", "method": "turn/event", "params": event}),
        (SERVE, "", {"jsonrpc": "2.0", "id": 1, "method": "turn/run", "params": {}}),
        (SERVE, "", {"jsonrpc": "2.0", "id": 1}),
        (SERVE, "#/$defs/MethodResults/properties/turn~1run", {"status": "completed"}),
    ]
    cases = [{"schema": file, "pointer": at, "value": value} for file, at, value in good + bad]
    env = os.environ | {"NODE_PATH": str(project / "node_modules")}
    done = node(schema_dir(), HERE / "validate.cjs", input=json.dumps(cases), env=env)
    assert (done.returncode, done.stderr) == (0, "")
    verdicts = zip(good + bad, json.loads(done.stdout), strict=True)
    assert [case for case, is_valid in verdicts if not is_valid] == bad


@pytest.mark.parametrize("release", ["typescript", "json2ts-16"], ids=["18", "16"])
def test_typescript_types_are_named_fit_real_messages_and_catch_mistakes(release, traffic, project):
    lines = []
    for file in FILES:
        declared = re.findall(r"(?m)^export \w+ (\w+)", generate_typescript(project, file, release))
        root = document(file)["title"].title().replace(" ", "").replace("-", "")
        assert set(declared) == {root, *document(file)["$defs"]} - {"ConfigFile"}
        lines.append(f'import type * as {stem(file)} from "./{file.replace(".json", ".js")}";')
    typed = [("config.HarnessHostConfig", CONFIG), ("script.Script", SCRIPT)]
    for sent in traffic:
        typed.append((f"{stem(sent.file)}.{sent.sender.title()}Message", sent.message))
        if sent.reply_to:
            typed.append((f"{stem(sent.file)}.{result_type(sent)}", sent.message["result"]))
    lines += [f"({json.dumps(value)}) satisfies {type};" for type, value in typed]
    lines += NARROWING + MISTAKES
    (project / "check.mts").write_text("\n".join(lines))
    errors = compile_typescript(project, "check.mts").stdout
    places = re.findall(r"(?m)^(\S+)\((\d+),\d+\): error", errors)
    assert {name for name, _ in places} == {"check.mts"}, errors
    assert {lines[int(number) - 1] for _, number in places} == set(MISTAKES), errors


def test_python_models_are_named_and_parse_real_messages_whole(traffic, home, monkeypatch):
    models = {}
    for file, root in [(HARNESS, "HarnessProtocolMessage"), (SERVE, "ServeMessage")]:
        models[file], names = generate_python(home, file, monkeypatch)
        assert names == {root, *document(file)["$defs"]}

    def parsed(file, name, value):
        model = getattr(models[file], name).model_validate(value)
        return model.model_dump(mode="json", by_alias=True, exclude_unset=True)

    for sent in traffic:
        if "aprovals" not in (sent.message.get("params") or ()):
            assert parsed(sent.file, f"{sent.sender.title()}Message", sent.message) == sent.message
        if sent.reply_to:
            result = sent.message["result"]
            assert parsed(sent.file, result_type(sent), result) == result
    with pytest.raises(pydantic.ValidationError, match="sesion"):
        parsed(SERVE, "RunParams", {"prompt": "hi", "sesion": "s"})


@pytest.mark.parametrize(
    ("file", "root", "good", "bad"),
    [
        ("config.json", "HarnessHostConfig", CONFIG, {"tools": {"deny": "exec"}}),
        ("script.json", "Script", SCRIPT, [{"sya": "Hello"}]),
    ],
    ids=["config", "script"],
)
def test_python_models_of_the_files_that_users_write(file, root, good, bad, home, monkeypatch):
    models, names = generate_python(home, file, monkeypatch)
    assert names >= {root, *document(file)["$defs"]}
    assert [name for name in names if name[-1].isdigit()] == []
    getattr(models, root).model_validate(good)
    with pytest.raises(pydantic.ValidationError):
        getattr(models, root).model_validate(bad)


@runs(lines=Example("sh", "npx json2ts", "node serve_client.mjs"))
def test_the_typescript_client_compiles_and_refunds_only_once_approved(
    lines, project, home, monkeypatch
):
    for path in (EXAMPLE, schema_dir() / SERVE):
        shutil.copy(path, project)
    install_new_node()
    monkeypatch.setenv("npm_config_offline", "true")
    monkeypatch.setenv("npm_config_update_notifier", "false")
    steps = [call("refund", order=7), call("refund", order=8), say("One\u2028refund.")]
    with ScriptedModel(*steps) as model:
        settings = write_json(home / "config.json", model.config("codex", programs.codex()))
        monkeypatch.setenv("HARNESS_HOST_CONFIG", settings)
        with Shell(project) as bash:
            printed = bash.run(lines, input="y\nn\n").out
    assert printed.endswith("\nOne\u2028refund.\n")
    by_item = {}
    for item, line in re.findall(r"(?m)^\[(\S+)\] (.*)", printed):
        by_item.setdefault(item, set()).add(line)
    assert list(by_item.values()) == [
        {"refund started", 'Allow refund {"order":7}? (y/n)', "refunding order 7", "completed"},
        {"refund started", 'Allow refund {"order":8}? (y/n)', "denied"},
    ]
    approved, denied = model.requests[-1].tool_results
    assert ("Order 7 is refunded." in approved, "denied" in denied) == (True, True)
