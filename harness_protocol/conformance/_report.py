"""What a conformance run found."""

from typing import Literal

from harness_protocol._data.record import Record


class Failed(Exception):
    """The harness broke the promise that a check is about."""


class NotTested(Exception):
    """A check could not be exercised."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


class CheckResult(Record, frozen=True):
    """`detail` is what was shown to hold, what went wrong, or why nothing was tried."""

    name: str
    status: Literal["passed", "failed", "not_tested"]
    detail: str


class ConformanceReport(Record, frozen=True, kw_only=True):
    """`ok` says that no check failed. `name` and `version` are the harness's own."""

    ok: bool
    name: str | None
    version: str | None
    checks: tuple[CheckResult, ...]

    def __getitem__(self, name: str) -> CheckResult:
        return {check.name: check for check in self.checks}[name]
