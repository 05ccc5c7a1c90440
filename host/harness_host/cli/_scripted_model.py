"""`harness-host scripted-model`: a model on loopback that plays a script file."""

import json
import shlex
import signal
import threading
from contextlib import ExitStack
from typing import IO, Any

import click

from harness_host._files import open_private
from harness_host.cli._options import examples, json_option
from harness_host.cli._print import print_note, safe
from harness_host.testing import ModelRequest, ScriptedModel
from harness_protocol.errors import InputError
from harness_protocol.script import Step
from harness_protocol.script_file import read_script

_STOPS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_SHOWN_CHARACTERS = 80


@click.command(
    epilog=examples(
        """echo '[{"think": "hm"}, {"say": "Hello"}]' > script.json""",
        "harness-host scripted-model --script script.json --log requests.jsonl",
    )
)
@click.option("--script", metavar="FILE", help='The steps, as JSON. After them, it says "ok".')
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: a free one.")
@click.option("--log", metavar="FILE", help="Append each request to FILE, as a line of JSON.")
@click.option("--runtime", default="embedded", help="The runtime that the host's config pins.")
@json_option
def command(script: str | None, port: int, log: str | None, runtime: str, as_json: bool) -> None:
    """Serve a model that plays a script, on 127.0.0.1, until stopped by a signal.

    Once it listens, it prints its URL, and the settings that point Codex, the Claude CLI or a host
    at it. It speaks OpenAI Responses and Chat Completions, Anthropic Messages and Gemini.
    """
    steps = read_script(script) if script is not None else []
    # The server's threads inherit this mask, so the signals come only to `sigwait`.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    with ExitStack() as stack:
        try:
            file = stack.enter_context(open_private(log, "ab")) if log is not None else None
        except OSError as error:
            raise InputError(f"cannot write the log {log}: {error.strerror}") from None
        try:
            model = stack.enter_context(_LoggingModel(file, *steps, port=port))
        except OSError as error:
            raise InputError(f"cannot listen on port {port}: {error.strerror}") from None
        settings = _settings(model, runtime)
        click.echo(json.dumps(settings) if as_json else _described(settings))
        signal.sigwait(_STOPS)


class _LoggingModel(ScriptedModel):
    """Logs each request before it is answered, and keeps none, since it may run for long."""

    def __init__(self, file: IO[bytes] | None, *steps: Step, port: int) -> None:
        super().__init__(*steps, port=port)
        self._file, self._writing = file, threading.Lock()

    def _note(self, request: ModelRequest, *, is_side: bool) -> None:
        read = ("path", "api", "model", "prompt", "headers", "body")
        row = {"side": is_side, **{name: getattr(request, name) for name in read}}
        row |= {"tools": list(request.tools), "toolResults": request.tool_results}
        with self._writing:
            if self._file is not None:
                self._file.write(json.dumps(row).encode() + b"\n")
            said = f" {request.model} {request.prompt[:_SHOWN_CHARACTERS]!r}" if request.api else ""
            print_note(safe(request.path + said))


def _settings(model: ScriptedModel, runtime: str) -> dict[str, Any]:
    provider = f'{{name="scripted",base_url="{model.url}/v1"}}'
    overrides = ("model=gpt-5.5", "model_provider=scripted", f"model_providers.scripted={provider}")
    return {
        "url": model.url,
        "apiKey": model.api_key,
        "codex": {"args": [part for each in overrides for part in ("-c", each)]},
        "claude": {"env": {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": model.api_key}},
        "config": model.config(runtime),
    }


def _described(settings: dict[str, Any]) -> str:
    variables = " ".join(f"{name}={value}" for name, value in settings["claude"]["env"].items())
    return (
        f"{settings['url']}\n\n"
        f"Codex:\n  codex {shlex.join(settings['codex']['args'])}\n\n"
        f"The Claude CLI:\n  {variables} claude\n\n"
        f"A host, as its config:\n  {json.dumps(settings['config'])}\n"
    )
