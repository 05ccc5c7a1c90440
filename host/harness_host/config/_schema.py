"""The config's JSON Schema."""

from typing import Any

import msgspec

from harness_host.config._shape import ConfigFile

_NULL = {"type": "null"}
_SECRET_REF = {
    "title": "SecretRef",
    "description": "A secret that is kept elsewhere, such as in the environment.",
    "type": "object",
    "properties": {"source": {}, "id": {}},
    "required": ["source", "id"],
}
_VALUES = {
    "type": "object",
    "additionalProperties": {
        "anyOf": [{"type": "string"}, {"type": "integer"}, {"type": "boolean"}, _SECRET_REF]
    },
}

# Forms that the decoder rewrites before it checks a key's type.
_OTHER_FORMS = {"command": {"type": "string"}, "apiKey": _SECRET_REF}
_WIDER_FORMS = {"env": _VALUES, "headers": _VALUES}


def config_schema() -> dict[str, Any]:
    """The schema of the keys that we use. It permits others, as the reader does."""
    schema = msgspec.json.schema(ConfigFile)
    for section in schema["$defs"].values():
        for key, declared in section["properties"].items():
            if key not in section["required"]:
                section["properties"][key] = _as_read(key, declared)
    return schema


def _as_read(key: str, declared: dict[str, Any]) -> dict[str, Any]:
    """An optional key's schema, with every form that the reader takes. Null is the default."""
    default = {"default": declared.pop("default")} if "default" in declared else {}
    forms = [_WIDER_FORMS[key]] if key in _WIDER_FORMS else declared.get("anyOf", [declared])
    if key in _OTHER_FORMS:
        forms.append(_OTHER_FORMS[key])
    return {"anyOf": [*(form for form in forms if form != _NULL), _NULL], **default}
