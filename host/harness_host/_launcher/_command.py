"""The launcher as a program: its command line, its variables, and what its failures mean."""

import os
from collections.abc import Sequence
from itertools import takewhile

from harness_protocol import __version__

# These tell a launcher where its server is, and how to log in there. None holds a model's key.
_VARIABLES = frozenset(
    "SSH_AUTH_SOCK SSH_AGENT_PID SSH_SK_PROVIDER KRB5CCNAME KRB5_CONFIG "  # noqa: SIM905
    "KUBECONFIG KUBERNETES_SERVICE_HOST KUBERNETES_SERVICE_PORT "
    "AWS_PROFILE AWS_REGION AWS_DEFAULT_REGION AWS_CONFIG_FILE AWS_SHARED_CREDENTIALS_FILE "
    "AWS_ROLE_ARN AWS_WEB_IDENTITY_TOKEN_FILE AZURE_CONFIG_DIR GOOGLE_APPLICATION_CREDENTIALS "
    "LXD_CONF LXD_DIR INCUS_CONF INCUS_DIR INCUS_SOCKET".split()
)
_PREFIXES = ("DOCKER_", "COMPOSE_", "CONTAINER_", "CONTAINERS_", "CONTAINERD_", "CLOUDSDK_")
_NOT_FOUND = 127


def command_line(launcher: Sequence[str], id: str) -> tuple[str, ...]:
    """We add only plain words, which mean the same to a shell on the far side as to `exec`."""
    return (*launcher, "harness-host", "adapter", id)


def variables() -> dict[str, str]:
    """What a launcher gets besides the variables that every child inherits.

    It has no terminal, and ssh is told to open no window, so no prompt can wait for a person.
    """
    kept = {n: v for n, v in os.environ.items() if n in _VARIABLES or n.startswith(_PREFIXES)}
    return kept | {"SSH_ASKPASS_REQUIRE": "never"}


def short_name(launcher: Sequence[str]) -> str:
    """Such as `ssh build-box`. The whole command may be long, and its options may hold a secret."""
    own = takewhile(lambda word: word != "env", launcher[1:])  # The rest runs on the far side.
    targets = [word for word in own if not word.startswith("-") and "=" not in word]
    return " ".join((os.path.basename(launcher[0]), *targets[-1:]))


def advice(id: str, status: int | None, stderr: str) -> str:
    """What to do about a launcher that ended before the far side had greeted us."""
    if "No such command 'adapter'" in stderr:
        return (
            "the far side's harness-host is too old to have the command `adapter`; "
            f"install harness-host {__version__} there"
        )
    if stderr.startswith("cannot run "):  # The guardian's words.
        return f"install the launcher here, or correct harnesses.{id}.launcher"
    if status == _NOT_FOUND or "harness-host" in stderr:
        return f"harness-host {__version__} must be installed on the far side, and on its PATH"
    if status == 0:
        return "the launcher must pass its input on, as `docker exec -i` does"
    return f"harnesses.{id}.launcher must reach the far side without asking for anything"
