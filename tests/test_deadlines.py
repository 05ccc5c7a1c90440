"""Each layer must be done stopping before the layer around it gives up."""

from harness_acp._attempt import CANCEL_GRACE_SECONDS
from harness_claude._connection import INTERRUPT_SECONDS
from harness_host.store._sqlite._format import LOCK_SECONDS
from harness_protocol import deadlines

CLOSING = deadlines.EXIT_GRACE_SECONDS + deadlines.TERM_GRACE_SECONDS


def test_each_adapter_has_killed_a_stubborn_program_within_its_budget():
    assert INTERRUPT_SECONDS + CLOSING < deadlines.NATIVE_STOP_SECONDS
    assert CANCEL_GRACE_SECONDS < deadlines.NATIVE_STOP_SECONDS


def test_a_closing_host_outwaits_a_stubborn_child_and_a_locked_store():
    worst = deadlines.TURN_STOP_SECONDS + CLOSING + deadlines.KILL_GRACE_SECONDS + LOCK_SECONDS
    assert worst < deadlines.HOST_STOP_SECONDS


def test_a_harness_has_the_time_that_protocol_1_promises():
    assert deadlines.NATIVE_STOP_SECONDS < deadlines.HARNESS_STOP_SECONDS == 4
