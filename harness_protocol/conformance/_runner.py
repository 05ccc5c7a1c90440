"""Runs the checks in order, and reports each one."""

import tempfile
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from os import PathLike, fspath
from pathlib import Path

import anyio

from harness_protocol._kit.tasks import open_tasks
from harness_protocol.conformance import (
    _access,
    _basics,
    _capabilities,
    _consent,
    _interrupts,
    _model,
    _options,
    _referee,
    _sessions,
    _steering,
)
from harness_protocol.conformance._bench import Bench, as_failure
from harness_protocol.conformance._relay import open_relay
from harness_protocol.conformance._report import CheckResult, ConformanceReport, Failed, NotTested
from harness_protocol.conformance._rules import RULES_BY_CHECK
from harness_protocol.conformance._scenarios import Scenarios
from harness_protocol.errors import HostError, InputError
from harness_protocol.transport._programs import is_installed

Command = Sequence[str | PathLike[str]]

# A check's docstring is its `detail` when it passes. It may return a caveat to add to that.
_CHECKS: dict[str, Callable[[Bench], Awaitable[str | None]]] = {
    check.__name__.replace("_", "-"): check
    for module in (
        _basics,
        _interrupts,
        _sessions,
        _model,
        _capabilities,
        _consent,
        _access,
        _steering,
        _options,
    )
    for check in module.CHECKS
}
# If one of these fails, the later checks are skipped, since they would fail for the same reason.
_PREREQUISITES = ("handshake", "turn")

_LONGEST_QUOTE = 600

CHECK_NAMES = tuple(RULES_BY_CHECK)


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
        async with open_relay(scenarios.route) as model, open_tasks() as tasks:
            bench = Bench(argv, scenarios, Path(scratch).resolve(), model, tasks)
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
    try:
        return CheckResult(name, "passed", await _run_check(name, bench, earlier))
    except NotTested as reason:
        return CheckResult(name, "not_tested", bench.context.secrets.redact(str(reason)))
    except HostError as error:
        return _failure(name, as_failure(error), bench)
    except Failed as failure:
        return _failure(name, failure, bench)


async def _run_check(name: str, bench: Bench, earlier: Sequence[CheckResult]) -> str:
    """What the check showed to hold."""
    if name in bench.findings.fouls:
        raise bench.findings.fouls[name]
    for result in earlier:
        if result.name in _PREREQUISITES and result.status == "failed":
            raise NotTested(f"the {result.name} check failed", "mend that first")
    if name == "honest-claims" and not bench.findings.tried_claims:
        remedy = "give a `write` or `nativeTool` prompt, and run native-effects too"
        raise NotTested("no turn reported a native tool", remedy)
    if name in _referee.CHECKS:
        return _referee.CHECKS[name]
    bench.findings.last_line = None
    bench.model.forget()
    caveat = await _CHECKS[name](bench)
    return " ".join(filter(None, (_CHECKS[name].__doc__, caveat)))


def _failure(name: str, failure: Failed, bench: Bench) -> CheckResult:
    redact, rules = bench.context.secrets.redact, RULES_BY_CHECK[name]
    rule = failure.rule or next(iter(rules))
    detail, message = f"{redact(str(failure))}\nrule {rule}: {rules[rule]}", None
    if line := failure.line or bench.findings.last_line:
        message = redact(line)  # Before it is cut, or half of a key could be left.
        if len(message) > _LONGEST_QUOTE:
            message = f"{message[:_LONGEST_QUOTE]}..."
        detail += f"\n{message}"
    return CheckResult(name, "failed", detail, rule, message)
