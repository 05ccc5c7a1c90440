"""What each provider refuses in a schema, from its documentation and its error messages.

Each function fails an assertion if its provider would fail the request.
"""

import json
import re

from jsonschema import Draft202012Validator

FORMATS = "date-time time date duration email hostname ipv4 ipv6 uuid".split()  # noqa: SIM905
SHAPE = "type title description properties required additionalProperties items enum const anyOf"
NUMBERS = "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"
STRICT = set(f"{SHAPE} {NUMBERS} $ref $defs pattern format minItems maxItems".split())
CLAUDE = set(f"{SHAPE} pattern format minItems".split())
GEMINI = {"type", "title", "description", "default", "enum", "items", "properties", "required"}


def parts(schema):
    yield schema
    inner = [schema.get(key) for key in ("items", "additionalProperties", "not", "propertyNames")]
    for key in ("properties", "$defs", "patternProperties"):
        inner += schema.get(key, {}).values()
    for key in ("anyOf", "oneOf", "allOf", "prefixItems"):
        inner += schema.get(key, ())
    for part in inner:
        if isinstance(part, dict):
            yield from parts(part)


def has_type(schema, name):
    return name in (kind if isinstance(kind := schema.get("type"), list) else [kind])


def nesting(value):
    inner = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    )
    return 0 if inner is None else 1 + max(map(nesting, inner), default=0)


def check_tool(schema, *, metaschema=True):
    if metaschema:
        Draft202012Validator.check_schema(schema, format_checker=None)
    assert schema["type"] == "object"
    assert not schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not", "$ref"}
    assert nesting(schema) < 100
    for part in parts(schema):
        assert all(isinstance(member, dict) for member in part.get("properties", {}).values())
        if "$ref" in part:
            assert part["$ref"].removeprefix("#/$defs/") in schema["$defs"]


def check_anthropic_tool(schema, **options):
    check_tool(schema, **options)
    assert all(re.fullmatch("[a-zA-Z0-9_.-]{1,64}", name) for name in schema["properties"])


def check_openai_tool(schema, **options):
    check_tool(schema, **options)
    assert "properties" in schema
    for part in parts(schema):
        assert not has_type(part, "array") or isinstance(part["items"], dict)
        for pattern in (part.get("pattern", ""), *part.get("patternProperties", ())):
            re.compile(pattern)


def check_gemini_tool(schema, **_):
    assert schema["type"] == "object"
    for part in parts(schema):
        assert part.keys() <= GEMINI
        assert isinstance(part.get("type", ""), str)
        assert (part.get("type") == "array") == ("items" in part)
        assert set(part.get("required", ())) <= set(part.get("properties", ()))
        if "enum" in part:
            assert part["type"] == "string"
            assert all(isinstance(value, str) and value for value in part["enum"])


def check_openai_strict(schema):
    check_openai_tool(schema, metaschema=False)
    for part in parts(schema):
        assert part.keys() <= STRICT
        assert part.keys() == {"$ref"} or ("$ref" not in part and part.keys() & {"type", "anyOf"})
        assert part.get("format", "date") in FORMATS
        assert not re.search(r"\(\?<?[=!]", part.get("pattern", ""))
        assert not re.search(r'\\["n]', json.dumps([part.get("enum"), part.get("const")]))
        if has_type(part, "object"):
            assert part["additionalProperties"] is False
            assert sorted(part["required"]) == sorted(part["properties"])


def check_anthropic_format(schema):
    for part in parts(schema):
        assert part.keys() <= CLAUDE
        assert part.keys() & {"type", "anyOf", "enum", "const"}
        assert "anyOf" not in part or part.keys() <= {"anyOf", "title", "description"}
        assert part.get("minItems", 0) in (0, 1)
        assert not has_type(part, "object") or part["additionalProperties"] is False


def check_tools(api, schemas, *, is_gemini=False):
    if api == "gemini":  # Its own API takes whole JSON Schemas, under `parametersJsonSchema`.
        return
    check = check_anthropic_tool if api == "anthropic-messages" else check_openai_tool
    for schema in filter(None, schemas):  # In code mode, a tool is declared in TypeScript.
        (check_gemini_tool if is_gemini else check)(schema, metaschema=False)


def check_format(request):
    """The format that a request to the scripted model asks for, if any, held to its API's rules."""
    body = request.body
    if form := body.get("output_config", {}).get("format"):
        check_anthropic_format(form["schema"])
    elif form := (body.get("text") or {}).get("format"):
        (check_openai_strict if form["strict"] else check_openai_tool)(form["schema"])
    return form
