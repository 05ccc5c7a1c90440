"""Checks what agents ask of their runtimes: their folders, their options and a sandbox."""

import os
from collections.abc import Iterator

from msgspec.structs import replace

from harness_host._api.inventory import HarnessInfo
from harness_host._features import FOLDER_LISTS, Features
from harness_host.config import Agent
from harness_host.doctor._finding import Finding
from harness_protocol import Harness, find_skills
from harness_protocol.transport import sandbox_problem


async def check_bubblewrap() -> Finding:
    """Whether this machine can start a sandbox. Only an agent that asks for one makes it fail."""
    subject = "bubblewrap and socat"
    if problem := await sandbox_problem("socat"):
        return Finding("sandbox", subject, "note", f"only osSandbox needs them; {problem}")
    return Finding("sandbox", subject, "ok", "a sandbox can start")


def check_sandbox(subject: str, features: Features, info: HarnessInfo) -> Iterator[Finding]:
    """The runtime is the judge here, since each needs other programs for its sandbox."""
    if features.os_sandbox and info.sandbox_problem:
        yield Finding("sandbox", subject, "error", f"osSandbox is set, but {info.sandbox_problem}")
    elif features.network is False and not features.os_sandbox:
        # The contract does not say whether a runtime has a sandbox without being asked for one.
        risk = "network is false, which a runtime refuses unless its commands run in a sandbox"
        yield Finding("sandbox", subject, "warning", f"{risk}; set osSandbox to be sure of one")


def check_folders(subject: str, agent: Agent) -> Iterator[Finding]:
    for key in FOLDER_LISTS:
        for path in getattr(agent, key):
            if not os.path.isdir(path):
                problem = f"{key} has {path}, which is not a directory; create it, or remove it"
                yield Finding("config", subject, "error", problem)
            elif key == "skills" and not find_skills([path]):
                problem = f"skills has {path}, which holds no skill; give each skill a SKILL.md"
                yield Finding("config", subject, "warning", problem)


def check_options(
    subject: str, features: Features, harness: Harness
) -> tuple[list[Finding], Features]:
    """Report all the options that a runtime lacks, where a turn would stop at the first.

    Also returns the features without those, for the checks that follow.
    """
    lacking = [name for name in features.asked if not getattr(harness.contract, name)]
    if not lacking:
        return [], features
    keys = ", ".join(map(_config_key, lacking))
    them = "it" if len(lacking) == 1 else "them"
    problem = f"runtime {harness.id} cannot honour {keys}; remove {them}, or pin another runtime"
    rest = replace(features, **{name: getattr(Features(), name) for name in lacking})
    return [Finding("runtime", subject, "error", problem)], rest


def _config_key(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.capitalize, rest))
