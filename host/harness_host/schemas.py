"""Writes the JSON Schema files from the types: `python -m harness_host.schemas DIRECTORY`."""

import json
from pathlib import Path

import click

from harness_host import server
from harness_host.config import config_schema
from harness_protocol.stdio import messages
from harness_protocol.stdio.schema import DIALECT, protocol_schema


def generate() -> dict[str, str]:
    """The text of each file, by name."""
    documents = {
        "harness-protocol-1.json": protocol_schema("Harness Protocol 1", messages.METHODS),
        "serve-1.json": protocol_schema("harness-host serve, protocol 1", server.METHODS),
        "config.json": {"$schema": DIALECT, "title": "harness-host config", **config_schema()},
    }
    return {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}


@click.command()
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(directory: Path) -> None:
    """Write the JSON Schema of both protocols and the config into DIRECTORY."""
    for name, text in generate().items():
        (directory / name).write_text(text)


if __name__ == "__main__":
    main()
