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
    """The outcome of one check.

    `detail` says what was shown to hold, what went wrong, or why the check was not tried.
    """

    name: str
    status: Literal["passed", "failed", "not_tested"]
    detail: str


class ConformanceReport(Record, frozen=True, kw_only=True):
    """The outcomes of all the checks of one harness.

    `ok` says that no check failed. `name` and `version` are what the harness gave in its handshake.
    """

    ok: bool
    name: str | None
    version: str | None
    checks: tuple[CheckResult, ...]

    def __getitem__(self, name: str) -> CheckResult:
        return {check.name: check for check in self.checks}[name]
