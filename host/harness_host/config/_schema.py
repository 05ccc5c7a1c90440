"""The config's JSON Schema."""

from typing import Any

import msgspec

from harness_host.config._shape import ConfigFile

_SECRET_REF = {"type": "object", "required": ["source", "id"]}
_VALUES = {
    "additionalProperties": {"anyOf": [{"type": ["string", "integer", "boolean"]}, _SECRET_REF]}
}

# Forms that the decoder rewrites before it checks a key's type.
_OTHER_FORMS = {
    "command": {"type": "string"},
    "apiKey": _SECRET_REF,
    "env": {"type": "object", **_VALUES},
    "headers": {"type": "object", **_VALUES},
}


def config_schema() -> dict[str, Any]:
    """The schema of the keys that we use. It permits others, as the reader does."""
    schema = msgspec.json.schema(ConfigFile)
    for section in schema["$defs"].values():
        properties = section["properties"]
        for key in properties.keys() & _OTHER_FORMS.keys():
            properties[key] = {"anyOf": [properties[key], _OTHER_FORMS[key]]}
    return schema
