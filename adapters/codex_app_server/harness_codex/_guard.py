"""How a tool policy is enforced, where Codex's hooks do not reach."""

from typing import NamedTuple

from harness_codex._wire import Json
from harness_protocol import Attempt
from harness_protocol.errors import SelectionError


class Guard(NamedTuple):
    """The part of an attempt's tool policy that a child is started with."""

    hooked: bool = False
    denied: frozenset[str] = frozenset()

    @staticmethod
    def of(attempt: Attempt) -> "Guard":
        denied = frozenset(attempt.denied_tools)
        return Guard(attempt.check_tools or bool(denied), denied)

    def thread_config(self, *, modern: bool) -> Json:
        config: Json = {}
        if self.hooked and modern:
            # What is typed into a running command passes no hook.
            config["features.unified_exec_tty"] = False
        elif self.hooked:
            config["features.codex_hooks"] = True  # The older name of `features.hooks`.
        if "web_search" in self.denied:  # The provider runs it.
            config["web_search"] = "disabled"
        if "read" in self.denied:
            config["features.view_image"] = False
        return config

    def turn_params(self, *, modern: bool) -> Json:
        """Older releases neither hook `view_image` nor turn it off, except with the workspace."""
        if modern or not self.denied >= {"read", "exec"}:  # A shell reads any file anyway.
            return {}
        if "apply_patch" in self.denied:
            return {"environments": []}
        raise SelectionError(
            "this Codex cannot deny read while it allows apply_patch; upgrade it, or deny both"
        )
