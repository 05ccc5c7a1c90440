"""Messages checked against a published schema file."""

import textwrap
from functools import cache
from typing import Any

import msgspec
from jsonschema import Draft202012Validator, ValidationError
from jsonschema.exceptions import best_match

from harness_protocol.stdio.schema import schema_dir


@cache
def _document(file: str) -> dict[str, Any]:
    return msgspec.json.decode((schema_dir() / file).read_bytes(), type=dict[str, Any])


@cache
def _validator(file: str, reply_to: str | None) -> Draft202012Validator:
    document = _document(file)
    if result := document["methods"].get(reply_to, {}).get("result"):
        document = document | {"properties": document["properties"] | {"result": result}}
    return Draft202012Validator(document)


def schema_problem(
    message: object, *, reply_to: str | None = None, file: str = "harness-protocol-1.json"
) -> str | None:
    """What is wrong with a message, and where. `reply_to` is the method that it responds to."""
    error = next(_validator(file, reply_to).iter_errors(message), None)
    return None if error is None else textwrap.shorten(_explain(error), 300)


def _explain(error: ValidationError) -> str:
    if error.validator == "oneOf":
        return "a response has either `result` or `error`"
    tags = error.schema.get("discriminator") if isinstance(error.schema, dict) else None
    if tags is None or not isinstance(error.instance, dict):
        closest = best_match([error])
        return f"{closest.json_path}: {closest.message}"
    tag = error.instance.get("type")
    if not isinstance(tag, str) or tag not in tags["mapping"]:
        return f"{error.json_path}.type: {tag!r} is not one of {', '.join(tags['mapping'])}"
    branch = list(tags["mapping"]).index(tag)
    return _explain(next(inner for inner in error.context or () if inner.schema_path[0] == branch))
