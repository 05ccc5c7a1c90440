"""Becomes the program that stdin describes. A script, never imported by the host.

    python -I -S _launcher.py

Stdin holds `(argv, env, files)` in the format of `marshal`. So the variables are on no command
line, which any local user could read, and in the environment of no program before this one.
`files` maps a descriptor's number to the bytes that the program is to read from it.
"""

import marshal
import os
import signal
import sys


def main() -> None:
    argv, env, files = marshal.loads(sys.stdin.buffer.read())
    for number, content in files.items():
        in_memory = os.memfd_create("launcher")
        with open(in_memory, "wb", closefd=False) as file:
            file.write(content)
        os.lseek(in_memory, 0, os.SEEK_SET)
        os.dup2(in_memory, number)
    os.dup2(1, 2)  # One pipe for both streams keeps them in order.
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execve(argv[0], argv, env)
    except OSError as error:
        print(f"cannot run {argv[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    main()
