"""Checks that a program speaks Harness Protocol 1, by driving its real process.

def test_my_harness_conforms():
    assert_conforms(["./my-harness"], Scenarios(busy="Count to a million"))
"""

from harness_protocol.conformance._report import CheckResult, ConformanceReport
from harness_protocol.conformance._runner import CHECK_NAMES, assert_conforms, check_harness
from harness_protocol.conformance._scenarios import Scenarios

__all__ = [
    "CHECK_NAMES",
    "CheckResult",
    "ConformanceReport",
    "Scenarios",
    "assert_conforms",
    "check_harness",
]
