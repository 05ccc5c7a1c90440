"""How a tool policy is enforced, where Codex's hooks do not reach."""

from typing import NamedTuple

from harness_codex._wire import Json
from harness_protocol import Access, Attempt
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
            # These pass no hook here, so the policy could not stop them.
            config["features.multi_agent"] = config["features.image_generation"] = False
        if "web_search" in self.denied:  # The provider runs it.
            config["web_search"] = "disabled"
        if "read" in self.denied:
            config["features.view_image"] = False
        return config

    def turn_params(self, access: Access, *, modern: bool, fails_closed: bool) -> Json:
        """Raises `SelectionError` if this release cannot keep to the policy."""
        params: Json = {}
        if self.hooked and access == "full" and not fails_closed:
            # A call whose hook cannot start goes ahead, and no sandbox holds it. So it must ask.
            # In a sandbox this would not do: there an approved command may leave it.
            params["approvalPolicy"] = "untrusted"
        if "read" in self.denied and not modern:
            # It neither hooks `view_image` nor turns it off, except with the whole workspace.
            if not self.denied >= {"exec", "apply_patch"}:
                raise SelectionError(
                    "this Codex cannot deny read while it allows exec or apply_patch; "
                    "upgrade it, allow read, or deny all three"
                )
            params["environments"] = []
        return params
