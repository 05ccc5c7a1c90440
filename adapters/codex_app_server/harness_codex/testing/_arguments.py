"""The fake's command line: the flags of `codex app-server`, and its own settings.

A client owns the command line of its Codex, so each of the fake's own settings is also a variable.
"""

import argparse
import os
import shlex
import tomllib
from pathlib import Path

from harness_codex.testing._control import LOGIN_SECONDS, NEWEST
from harness_codex.testing._steps import PROCESS_FAULTS, TURN_FAULTS

_FAULTS = PROCESS_FAULTS | TURN_FAULTS
_STDIO = "stdio://"
_SWITCH = {"": False, "0": False, "false": False, "1": True, "true": True}
_FILES = {
    "script": "play these steps; with none, each turn echoes its prompt",
    "progress": "count the turns played here, so that processes share one script",
    "log": "append what the client sends, as lines of JSON",
    "replay": "play what `harness-host run --record` wrote",
}


def make_parser(*, as_module: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m harness_codex.testing" if as_module else "fake-codex",
        usage="%(prog)s [OPTIONS]" + ("" if as_module else " app-server"),
        description="A fake `codex app-server` on stdin and stdout. It needs no account or model.",
        epilog="faults:\n" + "\n".join(f"  {name:19}{what}" for name, what in _FAULTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=as_module,
    )
    add = parser.add_argument
    add("command", nargs="*", help=argparse.SUPPRESS)
    add("--control", type=Path, help=argparse.SUPPRESS)
    version = ["-V"] if as_module else ["-V", "--version"]
    add(*version, dest="print_version", action="store_true", help="print the version, as Codex")
    add("--print-schema", action="store_true", help="print the JSON Schema of a script")
    _add_settings(parser, ["--version", "--release"] if as_module else ["--release"])
    _add_codex_flags(parser)
    return parser


def _add_settings(parser: argparse.ArgumentParser, release: list[str]) -> None:
    title = "settings (also as variables: FAKE_CODEX_SCRIPT, FAKE_CODEX_LOGGED_OUT and so on)"
    add = parser.add_argument_group(title).add_argument
    for name, what in _FILES.items():
        add(f"--{name}", type=Path, metavar="FILE", default=_variable(name) or None, help=what)
    what = "keep threads and the login here, for later processes"
    add("--threads", type=Path, metavar="DIR", default=_variable("threads") or None, help=what)
    what, default = "the release to act as; empty for none", os.getenv("FAKE_CODEX_RELEASE", NEWEST)
    add(*release, dest="release", metavar="VERSION", default=default, help=what)
    add("--fault", action="append", metavar="NAME", help="repeatable; as a variable, NAME,NAME")
    add("--logged-out", action="store_true", help="start with no account")
    what, default = "how long a ChatGPT login takes", _variable("login_seconds")
    add("--login-seconds", type=_seconds, metavar="N", default=default or LOGIN_SECONDS, help=what)


def _add_codex_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("as for Codex").add_argument
    add("-c", "--config", action="append", default=[], type=_override, metavar="KEY=VALUE")
    for flag, on in (("--enable", True), ("--disable", False)):

        def feature(name: str, on: bool = on) -> tuple[str, object]:
            return f"features.{name}", on

        add(flag, action="append", dest="config", type=feature, metavar="FEATURE")
    add("--listen", default=_STDIO, metavar=_STDIO)
    add("--stdio", "--strict-config", "--analytics-default-enabled", action="store_true")


def parse(parser: argparse.ArgumentParser, *, as_module: bool) -> argparse.Namespace:
    """The options of this process. Raises `ValueError` for what the fake cannot do."""
    options, unknown = parser.parse_known_intermixed_args()
    if options.print_version or options.print_schema:
        return options
    if refused := [*options.command[options.command[:1] == ["app-server"] :], *unknown]:
        problem = f"the fake runs only `app-server`, and does not take {shlex.join(refused)}"
        raise ValueError(f"{problem}; see --help")
    if not (options.command or as_module):
        raise ValueError("give the subcommand, as in `fake-codex app-server`; see --help")
    if options.listen != _STDIO:
        raise ValueError(f"the fake listens only on {_STDIO}, not on {options.listen!r}")
    if options.control is None:
        _complete(options)
    if options.threads is None and not as_module and (home := os.environ.get("CODEX_HOME")):
        options.threads = Path(home, "fake-codex")
    return options


def _complete(options: argparse.Namespace) -> None:
    """Read the variables that argparse cannot take as defaults, and check the settings."""
    options.fault = options.fault or _variable("fault").replace(",", " ").split()
    for name in options.fault:
        if name not in _FAULTS:
            raise ValueError(f"there is no fault {name!r}; choose from {', '.join(_FAULTS)}")
    if (switch := _variable("logged_out").lower()) not in _SWITCH:
        raise ValueError(f"FAKE_CODEX_LOGGED_OUT must be 1 or 0, not {switch!r}")
    options.logged_out |= _SWITCH[switch]
    if options.script and options.replay:
        raise ValueError("a replay takes the place of the script, so give only one of them")


def _variable(name: str) -> str:
    return os.environ.get(f"FAKE_CODEX_{name.upper()}", "")


def _seconds(argument: str) -> float:
    if not (argument.replace(".", "", 1).isdecimal() and float(argument) <= 86_400):
        raise argparse.ArgumentTypeError(f"{argument!r} is not a number from 0 to 86400")
    return float(argument)


def _override(argument: str) -> tuple[str, object]:
    """As in Codex, a value is TOML, or else a string."""
    key, equals, value = map(str.strip, argument.partition("="))
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{argument!r} is not KEY=VALUE")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value
