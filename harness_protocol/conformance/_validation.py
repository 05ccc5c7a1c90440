"""Messages checked against a published schema file."""

import textwrap
from functools import cache
from typing import Any

import msgspec
from jsonschema import Draft202012Validator, ValidationError
from jsonschema.exceptions import best_match

from harness_protocol.stdio.schema import method_table, schema_dir


def schema_problem(
    message: object, *, reply_to: str | None = None, file: str = "harness-protocol-1.json"
) -> str | None:
    """What is wrong with a message, and where. `reply_to` is the method that it responds to."""
    # The whole schema is a union, whose errors would not say which member was meant.
    members = message if isinstance(message, dict) else {}
    if (method := members.get("method")) is not None:
        kind, reply_to = _kinds_by_method(file).get(str(method), "UnknownMessage"), None
    elif members.get("error") is None and "result" in members:
        kind = "SuccessResponse"
    elif members.get("error") is not None and members.get("result") is None:
        kind, reply_to = "ErrorResponse", None
    else:
        return "a response has either `result` or `error`"
    error = next(_validator(file, kind, reply_to).iter_errors(message), None)
    return None if error is None else textwrap.shorten(_explain(error, file), 300)


@cache
def _document(file: str) -> dict[str, Any]:
    return msgspec.json.decode((schema_dir() / file).read_bytes(), type=dict[str, Any])


@cache
def _kinds_by_method(file: str) -> dict[str, str]:
    definitions = _document(file)["$defs"]
    return {method: name for name in definitions if (method := _constant(file, name, "method"))}


def _constant(file: str, name: str, field: str) -> Any:
    """The one value that a field of a definition may have, or None."""
    return _document(file)["$defs"][name].get("properties", {}).get(field, {}).get("const")


@cache
def _validator(file: str, kind: str, reply_to: str | None) -> Draft202012Validator:
    document = _document(file)
    schema = document["$defs"][kind] | {"$defs": document["$defs"]}
    if reply_to and (result := method_table(document).get(reply_to, {}).get("result")):
        schema["properties"] = schema["properties"] | {"result": result}
    return Draft202012Validator(schema)


def _explain(error: ValidationError, file: str) -> str:
    branches: Any = error.validator_value if error.validator == "anyOf" else ()
    names = (branch.get("$ref", "").rpartition("/")[2] for branch in branches)
    tags = [name and _constant(file, name, "type") for name in names]
    if not (tags and all(tags) and isinstance(error.instance, dict)):
        closest = best_match([error])
        return f"{closest.json_path}: {closest.message}"
    if (tag := error.instance.get("type")) not in tags:
        return f"{error.json_path}.type: {tag!r} is not one of {', '.join(tags)}"
    meant = (inner for inner in error.context or () if inner.schema_path[0] == tags.index(tag))
    return _explain(next(meant), file)
