"""`appServer`: the section in which an OpenClaw config describes its Codex program."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta
from msgspec.structs import replace

from harness_protocol import HarnessSection, HarnessSettings, SectionReader

_WIDER_THAN: dict[str | None, tuple[str, ...]] = {
    "read-only": ("workspace-write", "full"),
    "workspace-write": ("full",),
}


class AppServerSection(HarnessSection, frozen=True, kw_only=True):
    """The keys of `appServer` that we can honour, or must refuse."""

    key: ClassVar[str] = "appServer"

    command: tuple[str, ...] = ()
    args: str | tuple[str, ...] = ("app-server",)
    transport: str = "stdio"
    request_timeout_ms: Annotated[int, Meta(ge=1)] | None = None
    sandbox: Literal["read-only", "workspace-write", "danger-full-access"] | None = None
    mode: str = "yolo"
    approval_policy: str = "never"

    def apply(self, settings: HarnessSettings | None, reader: SectionReader) -> HarnessSettings:
        self._refuse_wider_access(reader)
        if settings is not None and settings.command:
            return settings
        if not _is(self.transport, "stdio"):
            reader.defer("transport", 'only "stdio" is supported; name a command')
        if settings is None:
            settings = HarnessSettings()
            if self.request_timeout_ms:
                settings = replace(settings, request_timeout_seconds=self.request_timeout_ms / 1000)
        if not self.command:
            return settings
        args = reader.split("args", self.args) if isinstance(self.args, str) else self.args
        return replace(settings, command=(*self.command, *args))

    def _refuse_wider_access(self, reader: SectionReader) -> None:
        """Here only an agent's `access` confines Codex, so that must be as strict as these keys."""
        forbidden = {
            "sandbox": _WIDER_THAN.get(self.sandbox, ()),
            "mode": () if _is(self.mode, "yolo") else ("full",),
            "approvalPolicy": () if _is(self.approval_policy, "never") else ("full",),
        }
        for key, levels in forbidden.items():
            for access in reader.access_levels:
                if access in levels:
                    problem = f'it cannot be enforced with access: "{access}"'
                    raise reader.mistake(key, f"{problem}; remove one of the two")


def _is(written: str, word: str) -> bool:
    return written.strip().lower() == word
