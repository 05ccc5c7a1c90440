"""Runs a command and leaves none of its descendants behind. A script, never imported by the host.

    python -I -S _guardian.py LIFELINE_FD HOST_PID COMMAND...

Only the host holds the lifeline socket's other end. A byte on it asks for SIGTERM. Its end, the
host's death or the command's exit kills everything; the exit status goes back on the socket.

On Linux this process is a subreaper: orphans become its children, even from a new session. So it
only ever signals its own unreaped children, whose ids cannot be reused. Elsewhere it can reach
only its process group.
"""

import os
import select
import signal
import sys

PR_SET_CHILD_SUBREAPER = 36
# A fork of the host inherits the lifeline, so an open lifeline does not prove the host alive.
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
                os.kill(pid, signal.SIGKILL)
            except PermissionError:  # It ran as another user, as under sudo.
                spared.add(pid)
        for pid in doomed - spared:
            os.waitpid(pid, 0)


def listen_for_signals() -> int:
    """A descriptor that yields the number of each signal received."""
    heard, told = os.pipe()
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    return heard


def supervise(command: list[str], lifeline: int, host: int) -> int:
    signals = listen_for_signals()
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    try:
        child = os.posix_spawnp(command[0], command, os.environ, setsigdef=ignored_by_python)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        return 127
    os.close(0)
    os.close(1)
    # poll, not select: a busy host hands down descriptors above 1023.
    poller = select.poll()
    poller.register(lifeline, select.POLLIN)
    poller.register(signals, select.POLLIN)
    while os.getppid() == host:
        ready = dict(poller.poll(HOST_CHECK_SECONDS * 1000))
        if signals in ready and set(os.read(signals, 4096)) != {signal.SIGCHLD}:
            break
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1])
        if lifeline in ready:
            if not os.read(lifeline, 1):
                break
            os.kill(child, signal.SIGTERM)
    return -signal.SIGKILL


def main() -> None:
    lifeline, host = int(sys.argv[1]), int(sys.argv[2])
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        adopt_orphans()
    try:
        os.write(lifeline, b"%d" % supervise(sys.argv[3:], lifeline, host))
    finally:
        if sys.platform == "linux":
            kill_descendants()
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
