"""A scripted model on loopback and the replay of recordings, for tests with no account."""

from harness_host.testing._model import ScriptedModel
from harness_host.testing._replay import Replay
from harness_host.testing._request import Message, ModelRequest
from harness_protocol.script import (
    Gate,
    call,
    comment,
    cut,
    empty,
    fail,
    partial,
    patch,
    pause,
    plan,
    question,
    reroute,
    say,
    shell,
    think,
    together,
    usage,
    wait,
)

__all__ = [
    "Gate",
    "Message",
    "ModelRequest",
    "Replay",
    "ScriptedModel",
    "call",
    "comment",
    "cut",
    "empty",
    "fail",
    "partial",
    "patch",
    "pause",
    "plan",
    "question",
    "reroute",
    "say",
    "shell",
    "think",
    "together",
    "usage",
    "wait",
]
