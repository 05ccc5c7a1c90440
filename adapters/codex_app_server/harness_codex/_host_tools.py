"""Serving the calls that Codex makes of the host's tools."""

from collections.abc import Sequence
from contextlib import nullcontext

from msgspec import UNSET, Raw

from harness_codex._connection import CodexConnection
from harness_codex._late import LateNews
from harness_codex._scripts import is_from_script
from harness_codex._tools import image_message, offered_names
from harness_codex._translator import Translator
from harness_codex._wire import Json, ToolRequest
from harness_protocol import HostLink, ToolCall, ToolResult, ToolSpec
from harness_protocol.transport import RpcError

_IMAGES_FOLLOW = "(The result is an image, which follows in a message of its own.)"


class HostTools:
    """Runs the host's tools for one attempt's thread, which is `thread_id`, and its subagents."""

    def __init__(
        self,
        connection: CodexConnection,
        thread_id: str,
        tools: Sequence[ToolSpec],
        host: HostLink,
        translator: Translator,
        late: LateNews,
    ) -> None:
        self._connection, self._thread_id, self._host = connection, thread_id, host
        self._translator, self._late = translator, late
        self._names = {offered: name for name, offered in offered_names(tools).items()}

    async def serve(self, request: ToolRequest) -> Json:
        result = await self._call(request)
        content = [{"type": "inputText", "text": result.text}]
        content += [
            {"type": "inputImage", "imageUrl": m.data_url} for m in result.media if m.is_image
        ]
        return {"success": not result.is_error, "contentItems": content}

    async def _call(self, request: ToolRequest) -> ToolResult:
        if self._translator.is_completed:
            return ToolResult("Error: the turn has ended.", is_error=True)
        if not isinstance(request.arguments, dict | None):
            return ToolResult("Error: the arguments must be a JSON object.", is_error=True)
        name = self._names.get(request.tool, request.tool)
        is_ours = request.thread_id in ("", self._thread_id)
        subagent = UNSET if is_ours else request.thread_id
        call = ToolCall(request.call_id, name, request.arguments or {}, subagent=subagent)
        if not is_from_script(call.id):
            return await self._run(call)
        # A subagent does not hold the turn up.
        with self._late.waiting() if is_ours else nullcontext():
            result = await self._run(call)
            if is_ours and self._translator.is_paused:
                self._late.add_result(call, result)
                return result
            return await self._show_images(request, result)

    async def _run(self, call: ToolCall) -> ToolResult:
        result = await self._host.call_tool(call)
        self._translator.has_new_images |= any(media.is_image for media in result.media)
        return result

    async def _show_images(self, request: ToolRequest, result: ToolResult) -> ToolResult:
        """Put a result's images into the thread, and return the rest.

        A script would get each as a data URL, which its model could only read as text.
        """
        if not any(media.is_image for media in result.media):
            return result
        items = [image_message(request.tool, result.media)]
        try:
            params = {"threadId": request.thread_id, "items": items}
            await self._connection.call("thread/inject_items", params, Raw)
        except RpcError:  # Codex takes no items for some subagents.
            return result
        return ToolResult(result.text or _IMAGES_FOLLOW, is_error=result.is_error)
