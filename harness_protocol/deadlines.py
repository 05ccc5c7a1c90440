"""How long each layer may take to stop, in seconds.

A layer that is stopping waits for the layers inside it, so each budget is built from theirs. If an
outer budget were the shorter one, the outer layer would give up on work that was about to end
cleanly.
"""

__all__ = [
    "CALL_STOP_SECONDS",
    "EXIT_GRACE_SECONDS",
    "HARNESS_STOP_SECONDS",
    "HOST_STOP_SECONDS",
    "KILL_GRACE_SECONDS",
    "NATIVE_STOP_SECONDS",
    "SLOW_STOP_SECONDS",
    "STORE_LOCK_SECONDS",
    "TERM_GRACE_SECONDS",
    "TURN_STOP_SECONDS",
]

EXIT_GRACE_SECONDS = 1.0
"""For a child process to exit once its input has ended."""
TERM_GRACE_SECONDS = 0.5
"""For a child process to exit after SIGTERM."""
KILL_GRACE_SECONDS = 2.0
"""For a guardian to report that it has killed the child's whole tree."""

NATIVE_STOP_SECONDS = 3.0
"""For an adapter to stop an interrupted turn in its program."""
HARNESS_STOP_SECONDS = NATIVE_STOP_SECONDS + 1
"""For a harness to end an interrupted attempt. The extra second is for its reply to arrive."""
CALL_STOP_SECONDS = 1.0
"""For an attempt's cancelled tool calls to finish, and again for a steer that is under way."""
TURN_STOP_SECONDS = HARNESS_STOP_SECONDS + 2 * CALL_STOP_SECONDS
"""For an interrupted turn to have its result."""

STORE_LOCK_SECONDS = 5
"""For another program to let go of the store, so that a turn's result can be written."""
_CHILD_CLOSE_SECONDS = EXIT_GRACE_SECONDS + TERM_GRACE_SECONDS + KILL_GRACE_SECONDS
HOST_STOP_SECONDS = TURN_STOP_SECONDS + _CHILD_CLOSE_SECONDS + STORE_LOCK_SECONDS + 0.5
"""For a host to end a turn, or to close one of its parts.

At worst the turn stops, closes a child and waits for the store. The last half second is to spare.
"""
SLOW_STOP_SECONDS = HOST_STOP_SECONDS - 2 * CALL_STOP_SECONDS - 1
"""For an adapter in the host's process to stop a turn in a program that other turns still need.

Such a program is not closed, so this takes most of the host's time. A second is left for the store.
"""
