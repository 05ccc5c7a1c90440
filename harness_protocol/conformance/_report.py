"""What a conformance run found."""

from typing import Literal

from harness_protocol._data.record import Record


class Failed(Exception):
    """The harness broke a rule. `line` is the offending message, as the referee noted it.

    With no `rule`, it is the check's first one. With no `line`, it is the last one on the wire.
    """

    def __init__(self, what: str, rule: str | None = None, line: str | None = None) -> None:
        super().__init__(what)
        self.rule, self.line = rule, line


class NotTested(Exception):
    """A check could not be exercised. `remedy` says what would make it testable."""

    def __init__(self, why: str, remedy: str) -> None:
        super().__init__(f"{why}; to test it, {remedy}")


def expect(holds: object, otherwise: str, rule: str | None = None, line: str | None = None) -> None:
    if not holds:
        raise Failed(otherwise, rule, line)


class CheckResult(Record, frozen=True):
    """The outcome of one check.

    `detail` says what was shown to hold, what went wrong, or why the check was not tried. A failure
    has the name of the broken `rule`, and the offending `message` if there was one. That starts
    with `<` if the harness sent it, and with `>` if it was sent to the harness. `detail` repeats
    both.
    """

    name: str
    status: Literal["passed", "failed", "not_tested"]
    detail: str
    rule: str | None = None
    message: str | None = None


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

    def to_junit(self) -> str:
        """The report as JUnit XML, with a test case for each check."""
        from xml.etree import ElementTree as xml

        statuses = [check.status for check in self.checks]
        name = _for_xml(f"conformance.{self.name or 'harness'}")
        totals = {
            "tests": str(len(statuses)),
            "failures": str(statuses.count("failed")),
            "errors": "0",
        }
        root = xml.Element("testsuites", totals)
        skipped = str(statuses.count("not_tested"))
        suite = xml.SubElement(root, "testsuite", totals, name=name, skipped=skipped)
        for check in self.checks:
            case = xml.SubElement(suite, "testcase", classname=name, name=check.name)
            summary = _for_xml(check.detail.partition("\n")[0])
            if check.status == "failed":
                failure = xml.SubElement(case, "failure", message=summary, type=check.rule or "")
                failure.text = _for_xml(check.detail)
            elif check.status == "not_tested":
                xml.SubElement(case, "skipped", message=summary)
        xml.indent(root)
        return f'<?xml version="1.0" encoding="utf-8"?>\n{xml.tostring(root, "unicode")}\n'


def _for_xml(text: str) -> str:
    """Spell out what is not printable, since XML cannot hold most control characters at all."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
