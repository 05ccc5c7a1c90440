"""The filter on a sandboxed command's system calls, as a classic BPF program.

A read-only mount does not stop a connection to a Unix socket, and a daemon behind one, such as
Docker or systemd, would run anything outside the sandbox. So a command gets only network sockets,
which its network namespace confines, and pairs of sockets that are connected to each other.
"""

import errno
import socket
import struct
from typing import NamedTuple


class _Machine(NamedTuple):
    """The kernel's number for an architecture, and the numbers of three of its system calls."""

    audit_arch: int
    socket: int
    socketpair: int
    keyctl: int


MACHINES = {
    "x86_64": _Machine(0xC000003E, 41, 53, 250),
    "aarch64": _Machine(0xC00000B7, 198, 199, 219),
}
_IO_URING_SETUP = 425  # A ring can make sockets without the system call.
_FIRST_X32_CALL = 0x40000000
_AF_NETLINK = 16
_TYPE_MASK = 0xF
# The instructions, and the offsets in `struct seccomp_data` on a little-endian machine.
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_CALL, _ARCH, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24

Instruction = tuple[int, int, int, int]
"""The operation, how many instructions to skip if it is true and if it is false, and its value."""

_ALLOW: Instruction = (_RETURN, 0, 0, 0x7FFF0000)
_DENY: Instruction = (_RETURN, 0, 0, 0x00050000 | errno.EPERM)


def seccomp_filter(machine_name: str) -> bytes:
    """The filter for one of `MACHINES`. It refuses every call of a 32-bit program."""
    machine = MACHINES[machine_name]
    families = _allow_only(socket.AF_INET, socket.AF_INET6, _AF_NETLINK)
    # A datagram socket could send to any address, even as one of a pair.
    types = _allow_only(socket.SOCK_STREAM, socket.SOCK_SEQPACKET)
    calls = [
        _load(_CALL),
        *_when(_IF_AT_LEAST, _FIRST_X32_CALL, _DENY),
        *_when(_IF_EQUAL, _IO_URING_SETUP, _DENY),
        *_when(_IF_EQUAL, machine.keyctl, _DENY),  # The user's keyring can hold logins.
        *_when(_IF_EQUAL, machine.socket, _load(_FIRST_ARGUMENT), *families),
        *_when(
            _IF_EQUAL, machine.socketpair, _load(_SECOND_ARGUMENT), (_AND, 0, 0, _TYPE_MASK), *types
        ),
        _ALLOW,
    ]
    program = [_load(_ARCH), *_when(_IF_EQUAL, machine.audit_arch, *calls), _DENY]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)


def _load(offset: int) -> Instruction:
    return _LOAD, 0, 0, offset


def _when(test: int, value: int, *body: Instruction) -> list[Instruction]:
    return [(test, 0, len(body), value), *body]


def _allow_only(*values: int) -> list[Instruction]:
    return [*(step for value in values for step in _when(_IF_EQUAL, value, _ALLOW)), _DENY]
