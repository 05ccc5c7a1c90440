"""Runs the checks in order, and reports each one."""

import tempfile
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from os import PathLike, fspath
from pathlib import Path

import anyio

from harness_protocol._kit.tasks import open_tasks
from harness_protocol.conformance import _basics, _capabilities, _options, _sessions
from harness_protocol.conformance._bench import Bench
from harness_protocol.conformance._referee import RULES
from harness_protocol.conformance._report import CheckResult, ConformanceReport, Failed, NotTested
from harness_protocol.conformance._scenarios import Scenarios
from harness_protocol.errors import HostError, InputError
from harness_protocol.transport._jsonrpc import RpcError
from harness_protocol.transport._programs import is_installed

Command = Sequence[str | PathLike[str]]

_CHECKS: dict[str, Callable[[Bench], Awaitable[None]]] = {
    check.__name__.replace("_", "-"): check
    for check in (*_basics.CHECKS, *_sessions.CHECKS, *_capabilities.CHECKS, *_options.CHECKS)
}
# If one of these fails, the later checks are skipped, since they would fail for the same reason.
_PREREQUISITES = ("handshake", "turn")

CHECK_NAMES = (*_CHECKS, *RULES)


async def check_harness(
    command: Command,
    scenarios: Scenarios | None = None,
    *,
    only: Collection[str] = (),
    on_result: Callable[[CheckResult], None] | None = None,
) -> ConformanceReport:
    """Run every check, or those in `only` after `handshake` and `turn`.

    The harness gets a scratch workspace and state directory, and the environment that a host
    would give it. Raises `InputError` for a missing program or an unknown check.
    """
    scenarios = scenarios or Scenarios()
    argv = _checked(command, scenarios, only)
    wanted = [name for name in CHECK_NAMES if not only or name in (*_PREREQUISITES, *only)]
    results: list[CheckResult] = []
    with tempfile.TemporaryDirectory(prefix="conformance.", ignore_cleanup_errors=True) as scratch:
        async with open_tasks() as tasks:
            bench = Bench(argv, scenarios, Path(scratch).resolve(), tasks)
            for name in wanted:
                results.append(await _result(name, bench, results))
                if on_result:
                    on_result(results[-1])
    return ConformanceReport(
        ok=all(result.status != "failed" for result in results),
        name=bench.hello.name if bench.hello else None,
        version=bench.hello.version if bench.hello else None,
        checks=tuple(results),
    )


def assert_conforms(
    command: Command, scenarios: Scenarios | None = None, *, only: Collection[str] = ()
) -> ConformanceReport:
    """For a plain test: run `check_harness`, and raise `AssertionError` with what failed."""
    report = anyio.run(partial(check_harness, command, scenarios, only=only))
    if not report.ok:
        failures = [f"{c.name}: {c.detail}" for c in report.checks if c.status == "failed"]
        raise AssertionError("\n".join(["the harness does not conform", *failures]))
    return report


def _checked(command: Command, scenarios: Scenarios, only: Collection[str]) -> list[str]:
    if isinstance(command, str) or not command:
        raise InputError('give the command as a list, such as ["node", "harness.mjs"]')
    argv = [fspath(word) for word in command]
    if not is_installed(argv[0], scenarios.env):
        raise InputError(f"{argv[0]} is not an executable; give its path, or its interpreter first")
    if unknown := [name for name in only if name not in CHECK_NAMES]:
        raise InputError(f"there is no check {unknown[0]}; choose from {', '.join(CHECK_NAMES)}")
    return argv


async def _result(name: str, bench: Bench, earlier: Sequence[CheckResult]) -> CheckResult:
    redact = bench.context.secrets.redact
    if name in bench.findings.fouls:
        return CheckResult(name, "failed", redact(bench.findings.fouls[name]))
    for result in earlier:
        if result.name in _PREREQUISITES and result.status == "failed":
            return CheckResult(name, "not_tested", f"the {result.name} check failed")
    if name in bench.findings.untested:
        return CheckResult(name, "not_tested", bench.findings.untested[name])
    if name in RULES:
        return CheckResult(name, "passed", RULES[name])
    try:
        await _CHECKS[name](bench)
    except NotTested as reason:
        return CheckResult(name, "not_tested", str(reason))
    except RpcError as error:
        return CheckResult(name, "failed", redact(f"a request got error {error.code}: {error}"))
    except (Failed, HostError) as error:
        return CheckResult(name, "failed", redact(str(error)))
    return CheckResult(name, "passed", _CHECKS[name].__doc__ or "")
