"""Runs a command and leaves none of its descendants behind. A script, never imported by the host.

    python -I -S _guardian.py LIFELINE_FD HOST_PID WATCHDOG COMMAND...

The lifeline is a socket whose other end only the host holds. A byte from the host asks us to send
the command SIGTERM. When the host closes the socket, the host dies or the command exits, we write
the exit status to the socket and kill every descendant. The same happens when the deadline of the
host's `Watchdog` passes. WATCHDOG is its `FD,CLOCK,ROUND`, or `-` if there is none.

On Linux this process is a subreaper: orphans become its children, even from a new session. So it
only ever signals its own unreaped children, whose ids cannot be reused. Elsewhere it can reach
only its process group.
"""

import os
import select
import sys
import time

PR_SET_CHILD_SUBREAPER = 36
# Importing `signal` takes a quarter of our start-up, so that waits until the command is running.
SIGKILL, SIGPIPE, SIGTERM, SIGXFSZ = 9, 13, 15, 25
# A fork that C code makes keeps the lifeline, so an open lifeline does not prove the host alive.
HOST_CHECK_SECONDS = 0.5


def adopt_orphans() -> None:
    import ctypes

    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def parent_of(pid: str) -> int | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return int(stat.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return None


def kill_descendants() -> None:
    """Kill one generation at a time: each one's orphans are the next round's children."""
    me = os.getpid()
    spared: set[int] = set()
    while doomed := (
        {int(pid) for pid in os.listdir("/proc") if pid.isdigit() and parent_of(pid) == me} - spared
    ):
        for pid in doomed:
            try:
                os.kill(pid, SIGKILL)
            except PermissionError:  # It ran as another user, as under sudo.
                spared.add(pid)
        for pid in doomed - spared:
            os.waitpid(pid, 0)


def has_children() -> bool:
    """Whether any child is left. This cheap test saves most exits a search through /proc."""
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def spawn(command: list[str]) -> int:
    ignored_by_python = (SIGPIPE, SIGXFSZ)
    child = os.posix_spawnp(command[0], command, os.environ, setsigdef=ignored_by_python)
    os.close(0)
    os.close(1)
    return child


def seconds_left(watchdog: list[int]) -> float:
    """The time until the watchdog's deadline."""
    if not watchdog:
        return HOST_CHECK_SECONDS
    file, clock, own_round = watchdog
    now = time.clock_gettime(clock)  # First, or a pause of ours would make a good deadline old.
    while (state := os.pread(file, 64, 0)) != os.pread(file, 64, 0):  # It was being written.
        pass
    present_round, deadline = state.split()
    return float(deadline) - now if int(present_round) == own_round else 0


def supervise(child: int, lifeline: int, host: int, watchdog: list[int]) -> int:
    import signal

    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    # poll, not select: a busy host hands down descriptors above 1023.
    poller = select.poll()
    poller.register(lifeline, select.POLLIN)
    poller.register(signals, select.POLLIN)
    while os.getppid() == host and (left := seconds_left(watchdog)) > 0:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1])
        ready = dict(poller.poll(min(left, HOST_CHECK_SECONDS) * 1000))
        if signals in ready and set(os.read(signals, 4096)) != {signal.SIGCHLD}:
            break
        if lifeline in ready:
            if not os.read(lifeline, 1):
                break
            os.kill(child, SIGTERM)
    return -SIGKILL


def run(command: list[str], lifeline: int, host: int, watchdog: list[int]) -> int:
    if seconds_left(watchdog) <= 0:
        return -SIGKILL
    try:
        child = spawn(command)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        return 127
    return supervise(child, lifeline, host, watchdog)


def main() -> None:
    lifeline, host = int(sys.argv[1]), int(sys.argv[2])
    watchdog = [] if sys.argv[3] == "-" else [int(part) for part in sys.argv[3].split(",")]
    for file in (lifeline, *watchdog[:1]):
        os.set_inheritable(file, False)
    if sys.platform == "linux":
        adopt_orphans()
    try:
        os.write(lifeline, b"%d" % run(sys.argv[4:], lifeline, host, watchdog))
    finally:
        if sys.platform == "linux" and has_children():
            kill_descendants()
        os.killpg(0, SIGKILL)


if __name__ == "__main__":
    main()
