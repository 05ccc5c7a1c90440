"""Code mode, in which Codex's newer models call their tools from JavaScript.

Such a model is offered one tool, `exec`, which runs a script. That tool's description declares the
others in TypeScript. This module reads those declarations, writes the script for a step, and reads
the script's calls and results back, so that a test need not know which kind of model it runs on.
"""

import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

SCRIPT_TOOL = "exec"
WAIT_TOOL = "wait"
"""The tool with which a model waits for a script that is still running."""

# A heading has the tool's name in JavaScript, and then its own name if that differs.
_DECLARATION = re.compile(
    r"^### `(?P<identifier>[\w$]+)`(?: \(`(?P<name>[^`]+)`\))?\n.*?"
    r"^declare const tools: \{ (?P=identifier)\(\w+: (?P<type>.*?)\): Promise<",
    re.MULTILINE | re.DOTALL,
)
_TOKEN = re.compile(r'//[^\n]*|"(?:[^"\\]|\\.)*"|[\w$.+-]+|\S')
_PRIMITIVES = ("string", "number", "boolean", "null")

_CALLS = "const calls = "
_SEPARATOR = "\x1e"
# A step waits for its tools however long they take, as a direct call does.
_PRAGMA = '// @exec: {"yield_time_ms": 86400000}'
# Codex leaves some tools out of the description, so a name is also looked up without its namespace.
_RUN = r"""
async function run([name, given]) {
  const identifier = name.replace(/^\d|[^\w$]/g, "_");
  const found = identifier in tools
    ? identifier
    : ALL_TOOLS.find((tool) => tool.name.endsWith("__" + identifier))?.name;
  if (!found) return "unsupported call: " + name;
  let input = given;
  try { input = JSON.parse(given); } catch {}
  try { return await tools[found](input); } catch (error) { return String(error); }
}
function show(result) {
  if (typeof result === "string") return result;
  if (result?.image_url) return "";
  if (typeof result?.output !== "string") return JSON.stringify(result);
  const state = result.session_id == null
    ? "exited with code " + result.exit_code
    : "running with session ID " + result.session_id;
  return `Process ${state}\nOutput:\n${result.output}`;
}
for (const result of await Promise.all(calls.map(run))) {
  text("\x1e" + show(result));
  if (result?.image_url) image(result.image_url);
  for (const block of result?.content ?? []) if (block.type === "image") image(block);
}
"""


def write_script(calls: Sequence[tuple[str, str]]) -> str:
    """A script that makes these calls at once. Each is a tool's name and its arguments."""
    return f"{_PRAGMA}\n{_CALLS}{json.dumps(calls)};{_RUN}"


def called_by(script: str) -> list[str]:
    """The tools that a script calls. One that `write_script` did not write is a call of `exec`."""
    if not script.startswith(f"{_PRAGMA}\n{_CALLS}"):
        return [SCRIPT_TOOL]
    calls = script.split("\n")[1].removeprefix(_CALLS).removesuffix(";")
    return [name for name, _ in json.loads(calls)]


def split_results(output: str) -> list[str]:
    """The result of each call in a script's output. Any other output is one result."""
    return output.split(f"\n{_SEPARATOR}")[1:] or [output]


def declared_tools(description: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each tool's name, with as much of its JSON Schema as the TypeScript still holds."""
    for found in _DECLARATION.finditer(description):
        schema = _read_type(deque(_TOKEN.findall(found["type"])))
        yield found["name"] or found["identifier"], {} if schema == {"type": "string"} else schema


def _read_type(tokens: deque[str]) -> dict[str, Any]:
    schema = _read_single(tokens)
    for operator, keyword in (("&", "allOf"), ("|", "anyOf")):
        members = [schema]
        while _skip(tokens, operator):
            members.append(_read_single(tokens))
        if len(members) > 1 and all("enum" in member for member in members):
            schema = {"enum": [value for member in members for value in member["enum"]]}
        elif len(members) > 1:
            schema = {keyword: members}
    return schema


def _read_single(tokens: deque[str]) -> dict[str, Any]:
    token = tokens.popleft() if tokens else "unknown"
    if token == "{":
        return _read_object(tokens)
    if token == "(":
        inner = _read_type(tokens)
        _skip(tokens, ")")
        return inner
    if token == "Array" and _skip(tokens, "<"):
        items = _read_type(tokens)
        _skip(tokens, ">")
        return {"type": "array", "items": items}
    if token == "[":
        members = []
        while tokens and not _skip(tokens, "]"):
            members.append(_read_type(tokens))
            _skip(tokens, ",")
        return {"type": "array", "prefixItems": members}
    if token in _PRIMITIVES:
        return {"type": token}
    try:
        return {"enum": [json.loads(token)]}
    except ValueError:
        return {}


def _read_object(tokens: deque[str]) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": "object", "properties": {}}
    comments: list[str] = []
    while tokens and (token := tokens.popleft()) != "}":
        if token.startswith("//"):
            comments.append(token.removeprefix("//").strip())
        elif token == "[":
            _skip(tokens, "key", ":", "string", "]", ":")
            schema["additionalProperties"] = _read_type(tokens) or True
        elif token not in (";", ","):
            name = json.loads(token) if token.startswith('"') else token
            if not _skip(tokens, "?"):
                schema.setdefault("required", []).append(name)
            _skip(tokens, ":")
            described = {"description": "\n".join(comments)} if comments else {}
            schema["properties"][name] = _read_type(tokens) | described
            comments.clear()
    return schema


def _skip(tokens: deque[str], *expected: str) -> bool:
    """Take these tokens for as long as they come next. Returns whether they all did."""
    for token in expected:
        if not tokens or tokens[0] != token:
            return False
        tokens.popleft()
    return True
