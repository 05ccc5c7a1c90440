"""`Guard`, the settings by which a Codex child and its threads keep to the tool policy."""

from typing import NamedTuple

from harness_codex._wire import Json
from harness_protocol import Attempt
from harness_protocol.errors import SelectionError


class Guard(NamedTuple):
    """The part of the tool policy that is fixed when a child starts.

    A `hooked` child passes each native call through our hook. `denied` are the native tools that
    may never run. Some calls reach no hook, so the guard also turns off the features behind them.

    With `os_sandbox` and no policy, the hook `only_watches`, and no feature is turned off. It is
    our only news of a command that ran into the sandbox's walls.
    """

    hooked: bool = False
    denied: frozenset[str] = frozenset()
    only_watches: bool = False

    @staticmethod
    def of(attempt: Attempt) -> "Guard":
        denied = frozenset(attempt.denied_tools)
        if attempt.check_tools or denied:
            return Guard(True, denied)
        return Guard(attempt.os_sandbox, only_watches=attempt.os_sandbox)

    def thread_config(self, *, modern: bool) -> Json:
        config: Json = {}
        if self.hooked and not modern:
            config["features.codex_hooks"] = True  # The older name of `features.hooks`.
        if self.only_watches:
            return config
        if self.hooked and modern:
            # What is typed into a running command passes no hook.
            config["features.unified_exec_tty"] = False
        elif self.hooked:
            # These pass no hook here, so the policy could not stop them.
            config["features.multi_agent"] = config["features.image_generation"] = False
        if "web_search" in self.denied:  # The provider runs a search, so no hook sees it.
            config["web_search"] = "disabled"
        if "read" in self.denied:
            config["features.view_image"] = False
        return config

    def turn_params(self, *, is_confined: bool, modern: bool, fails_closed: bool) -> Json:
        """The policy's params for `turn/start`. Raises `SelectionError` if Codex cannot keep it."""
        params: Json = {}
        if self.hooked and not is_confined and not fails_closed:
            # This release runs a call whose hook cannot start, and here no sandbox
            # limits that call. So Codex must ask us first. In a sandbox we do not do this,
            # because a command that was approved may leave the sandbox.
            params["approvalPolicy"] = "untrusted"
        if "read" in self.denied and not modern:
            # This release has no hook for `view_image`. The only way to turn that tool off is to
            # take away the whole workspace, and so commands and patches too.
            if not self.denied >= {"exec", "apply_patch"}:
                raise SelectionError(
                    "this Codex cannot deny read while it allows exec or apply_patch; "
                    "upgrade it, allow read, or deny all three"
                )
            params["environments"] = []
        return params
