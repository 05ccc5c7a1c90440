"""Writes the JSON Schema files from the types: `python -m harness_host.schemas DIRECTORY`."""

import json
from contextlib import suppress
from pathlib import Path

import click

from harness_host import server
from harness_host.config import config_schema
from harness_protocol.stdio import messages
from harness_protocol.stdio.schema import DIALECT, Schema, message_schema, portable_definitions


def generate() -> dict[str, str]:
    """The text of each file, by name. `openapi.json` is among them only with the extra `http`."""
    documents = {
        "harness-protocol-1.json": message_schema("Harness Protocol message", messages.METHODS),
        "serve-1.json": _serve(),
        "config.json": _config(),
    }
    with suppress(ModuleNotFoundError):
        from harness_host.http._openapi import document_at

        documents["openapi.json"] = document_at("")
    return {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}


def _serve() -> Schema:
    document = message_schema("Serve message", server.METHODS)
    # The server adds this member to the result of any request that had an unknown field.
    warnings = {
        "description": "The unknown fields of the request, if it had any.",
        "type": "array",
        "items": {"type": "string"},
    }
    for method in server.METHODS.values():
        # `Empty` is the type of params too, and allows any member as it is.
        if method.sender == "client" and method.result and method.result is not messages.Empty:
            document["$defs"][method.result.__name__]["properties"]["warnings"] = warnings
    return document


def _config() -> Schema:
    schema = config_schema()
    definitions = portable_definitions(schema["$defs"])
    return {"$schema": DIALECT, "title": "harness-host config", **schema, "$defs": definitions}


@click.command()
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(directory: Path) -> None:
    """Write the schemas of both protocols, the config and the HTTP API into DIRECTORY."""
    for name, text in generate().items():
        (directory / name).write_text(text)


if __name__ == "__main__":
    main()
