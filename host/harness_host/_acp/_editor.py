"""The editor as one session sees it: a reader of updates, and a source of consent and answers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from harness_host import ALWAYS, DEFER, InputRequest
from harness_host._acp import _messages as wire
from harness_host._acp._updates import notice
from harness_host._handlers import Always, Reply
from harness_protocol import Question
from harness_protocol import _acp as acp
from harness_protocol.transport import Peer

_PERMISSIONS = (
    acp.PermissionOption("allow", "allow_once", "Allow"),
    acp.PermissionOption("always", "allow_always", "Always allow this call in this session"),
    acp.PermissionOption("reject", "reject_once", "Reject"),
)


class Editor:
    """One session's link to the editor. Cancelling a request withdraws it there."""

    def __init__(self, peer: Peer, session: str, client: acp.ClientCapabilities) -> None:
        self._peer, self._session, self.client = peer, session, client

    def send_nowait(self, *updates: wire.Update) -> None:
        for update in updates:
            self._peer.notify("session/update", wire.Notification(self._session, update))

    async def send(self, updates: Iterable[wire.Update]) -> None:
        """Send updates, and wait until they have been written to the editor's pipe.

        If the editor reads slowly, a turn goes on meanwhile, and its stream merges deltas.
        """
        self.send_nowait(*updates)
        await self._peer.pipe.drain()

    def notify(self, text: str, severity: str = "warning") -> None:
        self.send_nowait(notice(text, self.client, severity))

    async def approve(self, call: acp.CallFields) -> bool | Always:
        """Ask for permission. Any reply but the choice of an option that allows is a denial."""
        request = acp.PermissionRequest(self._session, call, _PERMISSIONS)
        reply = await self._peer.request(
            "session/request_permission", request, wire.PermissionReply, lane="waiting"
        )
        chosen = reply.outcome.option_id if reply.outcome.outcome == "selected" else None
        return ALWAYS if chosen == "always" else chosen == "allow"

    async def ask(self, request: InputRequest) -> Reply:
        """Put questions in a form. ACP forbids that for secrets, and some editors have no forms."""
        has_secret = any(question.is_secret for question in request.questions)
        if not isinstance((self.client.elicitation or {}).get("form"), dict):
            # Such a client may have no person behind it, so the turn must not wait for one.
            advice = "Do not type a secret here." if has_secret else "Reply in your next message."
            self._show(request, f"This editor has no forms, so it gets no answer now. {advice}")
            return {}
        if has_secret:
            command = f"harness-host requests answer {request.id}"
            self._show(request, f"A form may not take a secret. Run `{command}` in a terminal.")
            return DEFER
        form = wire.Elicitation(self._session, "form", *_form(request.questions))
        reply = await self._peer.request(
            "elicitation/create", form, wire.ElicitationReply, lane="waiting"
        )
        return _answers(request.questions, reply.content or {}) if reply.action == "accept" else {}

    def _show(self, request: InputRequest, advice: str) -> None:
        asked = "\n".join(map(_as_item, request.questions))
        text = f"\n\nThe agent asks:\n\n{asked}\n\n{advice}\n\n"
        self.send_nowait(acp.MessageChunk(acp.Block("text", text), request.id))


def _as_item(question: Question) -> str:
    choices = ", ".join(option.label for option in question.options)
    return f"- {question.question} ({choices})" if choices else f"- {question.question}"


def _form(questions: Sequence[Question]) -> tuple[str, dict[str, Any]]:
    """The message and the schema. A choice that also takes free text needs a second field."""
    fields: dict[str, Any] = {}
    for number, question in enumerate(questions):
        field: dict[str, Any] = {"type": "string", "title": question.header or question.question}
        if question.header:
            field["description"] = question.question
        # By number, since the host reads an answer such as "2" as the number of an option.
        choices = [
            {"const": str(place), "title": option.label, "description": option.description}
            for place, option in enumerate(question.options, 1)
        ]
        if choices and question.multi_select:
            field |= {"type": "array", "items": {"anyOf": choices}}
        elif choices:
            field["oneOf"] = choices
        fields[f"question_{number}"] = field
        if choices and question.is_other:
            fields[f"question_{number}_custom"] = {"type": "string", "title": "Other"}
    message = questions[0].question if len(questions) == 1 else "The agent has some questions."
    return message, {"type": "object", "properties": fields}


def _answers(
    questions: Sequence[Question], content: Mapping[str, str | list[str] | None]
) -> dict[str, list[str]]:
    answers = {}
    for number, question in enumerate(questions):
        chosen, typed = (_texts(content.get(f"question_{number}{end}")) for end in ("", "_custom"))
        answers[question.id] = chosen + typed if question.multi_select else typed or chosen
    return answers


def _texts(value: str | list[str] | None) -> list[str]:
    return [text for text in ([value] if isinstance(value, str) else value or []) if text.strip()]
