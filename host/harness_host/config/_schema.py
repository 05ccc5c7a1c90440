"""The config's JSON Schema."""

from typing import Any

import msgspec

from harness_host.config._shape import ConfigFile


def config_schema() -> dict[str, Any]:
    """The schema of the keys that we use. It permits others, as the reader does."""
    schema = msgspec.json.schema(ConfigFile)
    for section in schema["$defs"].values():
        properties = section["properties"]
        if "command" in properties:  # The reader splits a string before it checks the type.
            properties["command"] = {"anyOf": [{"type": "string"}, properties["command"]]}
    return schema
