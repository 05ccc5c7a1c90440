"""Serving one runtime in Harness Protocol 1, with what a launcher adds to it."""

import logging
import os
import socket
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from harness_host._adapter._link import FarLink
from harness_host._adapter._places import Places, locate
from harness_host._adapter._runtime import as_configured, from_own_config
from harness_host._adapter._secrets import FarSecrets
from harness_host._api.host import _resolve_state_dir
from harness_host._launcher import messages as wire
from harness_host.config._document import find_config
from harness_host.telemetry._notes import current_attempt
from harness_protocol import Attempt, AttemptResult, HarnessContext, Tasks, __version__
from harness_protocol._contract.playback import ChildNote
from harness_protocol.deadlines import SLOW_STOP_SECONDS
from harness_protocol.stdio._heartbeat import Heartbeat
from harness_protocol.stdio._server import HarnessServer, WireLink, Work
from harness_protocol.stdio.messages import AttemptParams, Empty, InitializeParams
from harness_protocol.transport import RequestId, Watchdog
from harness_protocol.transport._connection import stderr_log


class AdapterServer(HarnessServer):
    """A host that begins with `launcher/hello` sends its settings, and must then keep beating.

    Any other gets the plain protocol, and the runtime as this machine's config has it.
    """

    methods = wire.METHODS

    def __init__(
        self,
        id: str,
        config_path: str | None,
        tasks: Tasks,
        heartbeat: Heartbeat,
        watchdog: Watchdog,
    ) -> None:
        super().__init__(partial(from_own_config, id, config_path), tasks)
        self._id, self._config_path = id, config_path
        self._heartbeat, self._watchdog = heartbeat, watchdog
        self.is_launched = False
        self._state_dir = _resolve_state_dir(None)
        self._places = Places()
        self._secrets = secrets = FarSecrets()
        self._own_keys = secrets.own
        self._told: wire.Runtime | None = None

    async def on_request(self, method: str, params: Raw, id: RequestId) -> object:
        try:
            if method.startswith("launcher/"):
                return await self._serve_launcher(method, self.parse(method, params)) or Empty()
            return await super().on_request(method, params, id)
        finally:
            self.tell_runtime()

    async def aclose(self) -> None:
        await super().aclose()
        await self._places.aclose()

    def tell_runtime(self) -> None:
        """Tell the host what has changed of the harness, such as the version of its program."""
        if self.is_launched and self._opened:
            harness = self._harness
            runtime = wire.Runtime(harness.label, harness.version, harness.contract)
            if runtime != self._told:
                self._told = runtime
                self.notify("launcher/runtime", runtime)

    async def _serve_launcher(self, method: str, request: Any) -> object:
        match method.removeprefix("launcher/"):
            case "hello":
                return self._greet(request)
            case "configure":
                self._configure(request)
            case "negotiate":
                await self._harness.negotiate()
            case "locate":
                return locate(request.paths)
            case "attach":
                return await self._places.attach(request)
            case "detach":
                await self._places.detach(request.attempt_id)
            case "snapshot":
                await self._places.snapshot(request, self._given_context.state_dirs)
            case "diff":
                patch = await self._places.diff(request)
                return replace(patch, diff=patch.diff and self._own_keys.redact(patch.diff))
            case "waiting" if isinstance(link := self._links.get(request.attempt_id), FarLink):
                link.follow(request)
            case "close":
                await self.close_harness()
                await self._places.aclose()
        return None

    def _greet(self, hello: wire.Hello) -> wire.Hello:
        if hello.version == __version__:  # The host refuses any other, and names both.
            self.is_launched = True
            self._heartbeat.beat(hello.silence_seconds)
            self._heartbeat.listen(hello.silence_seconds)
        return wire.Hello(__version__, socket.gethostname())

    def _configure(self, given: wire.Configure) -> None:
        harness = as_configured(self._id, given, self._secrets)
        self._given, self._served = given, lambda _: harness
        if given.logs_stderr:  # Our own stderr reaches the host's log.
            stderr_log.setLevel(logging.DEBUG)

    def _context(self, params: InitializeParams) -> HarnessContext:
        """Both sides' files are private, since a container may have the host's mounts."""
        context = super()._context(params)
        others: Path | None = self._state_dir
        if self.is_launched:
            # The same path may be quite another folder here, such as the workspaces' parent.
            others = context.host_state_dir if os.path.isdir(context.state_dir) else None
            context = self._with_launcher(context)
        private = [*context.private_files, find_config(self._config_path)]
        if others and not _real(context.state_dir).is_relative_to(_real(others)):
            private.append(others)
        context = replace(context, private_files=tuple(_real(path) for path in private if path))
        self._given_context = context
        return context

    def _with_launcher(self, context: HarnessContext) -> HarnessContext:
        is_recorded = self._given.is_recorded
        return replace(
            context,
            # A sandbox takes this folder's parent for the place of all threads, and hides that.
            state_dir=self._state_dir / "harnesses" / f"{self._id}@{self._given.owner}",
            host_state_dir=self._state_dir,
            stop_seconds=SLOW_STOP_SECONDS,
            watchdog=self._watchdog,
            tap=self._tap if is_recorded else None,
            note=self._note if is_recorded else None,
        )

    async def _negotiate_at_start(self) -> None:
        if not self.is_launched:  # Such a host asks for that, and so learns the kind of an error.
            await super()._negotiate_at_start()

    def _new_link(self, attempt_id: str) -> WireLink:
        if not self.is_launched:
            return super()._new_link(attempt_id)
        return FarLink(self, attempt_id, self._own_keys, self._watchdog, self.tell_runtime)

    async def _settle(self, work: Work, attempt: Attempt, link: WireLink) -> AttemptResult:
        current_attempt.set(attempt.id)
        harness = self._harness
        # The watchdog cannot kill a tool that runs in this process, so each must ask first.
        is_ours = harness.placement == "in-process" and harness.contract.native_tool_hooks
        if isinstance(link, FarLink) and is_ours:
            link.host_checks, attempt = attempt.check_tools, replace(attempt, check_tools=True)
        try:
            result = await super()._settle(work, attempt, link)
            if result.error is None:
                return result
            message = self._secrets.redact(result.error.message)
            return replace(result, error=replace(result.error, message=message))
        finally:
            if isinstance(link, FarLink):
                link.flush()

    def _on_stopped_early(self, attempt_id: str) -> None:
        if self.is_launched:
            self.notify("launcher/stoppedEarly", AttemptParams(attempt_id))

    def _tap(self, harness: str, child: int, sender: str, line: bytes) -> None:
        text = self._secrets.redact(line.decode(errors="replace"))
        self.notify(
            "launcher/line", wire.Line(child, sender == "host", text, current_attempt.get())
        )

    def _note(self, note: ChildNote) -> None:
        self.notify("launcher/note", self._secrets.redact_json(wire.Noted(note).to_dict()))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
