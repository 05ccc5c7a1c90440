import os
import re
import shlex
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from cli.support import cli
from harness_host import __version__
from harness_host.cli import main
from programs import ROOT


def walk(command, parent=None):
    context = click.Context(command, parent, command.name)
    yield context
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from walk(command.get_command(context, name), context)


@pytest.mark.parametrize("words", [c.command_path.split()[1:] for c in walk(main)], ids=" ".join)
def test_every_command_has_an_example_and_the_shared_options(words):
    done = CliRunner().invoke(main, [*words, "--help"])
    options, _, examples = done.stdout.partition("Examples:")
    assert shlex.join(["harness-host", *words]) in examples
    assert all(flag in options for flag in ("--config", "--verbose", "--log-json"))


def test_the_manual_names_every_command_and_flag():
    manual = (ROOT / "docs/command.md").read_text()
    for context in walk(main):
        flags = [p.opts[-1] for p in context.command.params if isinstance(p, click.Option)]
        for word in (context.info_name, *flags):
            assert re.search(rf"[` ]{word}\b", manual), word


def test_python_dash_m_reports_the_version():
    printed = subprocess.check_output([sys.executable, "-m", "harness_host", "--version"])
    assert printed.decode() == f"harness-host {__version__}\n"


def test_a_mistyped_command_gets_a_suggestion():
    done = cli("stats")
    assert done.returncode == 2
    assert "'status'" in done.stderr


@pytest.mark.parametrize(
    ("line", "word"), [("se", "sessions"), ("sessions ex", "export"), ("run --access f", "full")]
)
def test_the_shell_completes(line, word):
    asked = {"COMP_WORDS": f"harness-host {line}", "COMP_CWORD": str(len(line.split()))}
    done = cli(env={**os.environ, **asked, "_HARNESS_HOST_COMPLETE": "bash_complete"})
    assert f"plain,{word}\n" in done.stdout


@pytest.mark.parametrize("word", ["--help", "status"])
def test_the_quick_commands_import_nothing_slow(word):
    done = cli(word, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"rich", "jsonschema", "openai", "anthropic", "harness_host.cli._stage"}
