"""`ScriptedModel`, a local model server that answers each request with the steps of a script."""

import threading
from collections.abc import Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any, Self

from harness_host.testing._http import Server
from harness_host.testing._reply import Reply
from harness_host.testing._request import Json, ModelRequest
from harness_protocol.script import Default, Script, Step, ends_reply, ends_turn, fail, say

_OK = say("ok")
# The user agents of programs that also send side requests, as for a title or a verdict. They always
# offer tools in a turn, so a request with none is a side request.
_ASK_ON_THE_SIDE = ("claude-cli", "opencode", "geminicli")
# codex-acp asks for its title in a thread like any other, with tools.
_TITLE_PROMPT = "Your task is to generate a very short title for a conversation"
_MODELS = {
    "openai-responses": "gpt-5.5",
    "openai-completions": "gpt-5.5",
    "anthropic-messages": "claude-sonnet-4-5",
}


class ScriptedModel:
    """A model server on loopback that plays a script, for as long as its `with` block lasts.

    It speaks OpenAI Responses and Chat Completions, Anthropic Messages and Gemini. Each request
    takes the steps of one reply. When none are left, `default` gives the turn: steps, or a function
    from the `ModelRequest` to steps, which suits sessions that run at once. What that function
    raises is raised again when the block ends. A `port` of 0 is any free one.
    """

    api_key = "sk-scripted-model-key"

    def __init__(self, *steps: Step, default: Default[ModelRequest] = _OK, port: int = 0) -> None:
        self.requests: list[ModelRequest] = []
        """The requests that took steps, in order."""
        self.side_requests: list[ModelRequest] = []
        """The others, such as those for a title or a token count."""
        self._script, self._port = Script(steps, default), port
        self._closing = threading.Event()
        self._errors: list[Exception] = []
        self._server: Server | None = None

    def __enter__(self) -> Self:
        self._closing.clear()
        self._server = Server(self._answer, self._port)
        self._thread = threading.Thread(target=self._server.serve, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        assert self._server
        self._closing.set()
        self._server.stop()
        self._thread.join()
        self._server.server_close()
        if self._errors:
            raise self._errors[0]

    @property
    def url(self) -> str:
        """`http://127.0.0.1:PORT`. Any path may follow it, such as `/v1`."""
        if self._server is None:
            raise RuntimeError("the model is not listening; use `with ScriptedModel() as model:`")
        return f"http://127.0.0.1:{self._server.server_address[1]}"

    def script(self, *steps: Step, default: Default[ModelRequest] | None = None) -> None:
        """Add steps after those that are left, and replace the default if one is given."""
        self._script.extend(steps, default)

    def config(
        self,
        runtime: str = "codex",
        command: str | Sequence[str] | None = None,
        *,
        api: str | None = None,
        model: str | None = None,
        harness: Mapping[str, Any] | None = None,
    ) -> Json:
        """A config for `Host` whose default model is this one, as `local/MODEL`, on `runtime`.

        `command` starts the runtime's program, and `harness` holds its other settings.
        """
        api = api or ("anthropic-messages" if runtime == "claude-cli" else "openai-responses")
        if api not in _MODELS:
            raise ValueError(f"unknown api {api!r}; use one of {', '.join(_MODELS)}")
        provider = {
            "baseUrl": self.url if api == "anthropic-messages" else f"{self.url}/v1",
            "apiKey": self.api_key,
            "api": api,
            "agentRuntime": {"id": runtime},
        }
        if command and not isinstance(command, str):
            command = list(command)
        settings = {**({"command": command} if command else {}), **(harness or {})}
        return {
            "models": {"providers": {"local": provider}},
            "agents": {"defaults": {"model": f"local/{model or _MODELS[api]}"}},
            "harnesses": {runtime: settings} if settings else {},
        }

    def _answer(self, request: ModelRequest) -> Reply | None:
        is_side = request.api is None or _is_on_the_side(request)
        self._note(request, is_side=is_side)
        if is_side:
            return Reply([say("Scripted")], request, self._closing) if request.api else None
        try:
            steps = self._script.take(ends_reply) or self._default_reply(request)
            _check_playable(steps)
        except Exception as error:
            self._errors.append(error)
            steps = [fail(400, message=f"the script raised {error!r}")]
        return Reply(steps, request, self._closing)

    def _note(self, request: ModelRequest, *, is_side: bool) -> None:
        (self.side_requests if is_side else self.requests).append(request)

    def _default_reply(self, request: ModelRequest) -> list[Step]:
        """The default turn's next reply, skipping those that the conversation already holds."""
        turn = Script[ModelRequest](self._script.default(request), _OK)
        roles = takewhile("user".__ne__, (role for role, _ in reversed(request.messages)))
        reply = turn.take(ends_reply)
        for role, _ in groupby(roles):
            if role == "call" and reply and not ends_turn(reply[-1]):
                reply = turn.take(ends_reply)
        return reply or [_OK]


def _check_playable(steps: Sequence[Step]) -> None:
    for step in steps:
        if type(step).__module__ != Step.__module__:
            raise TypeError(f"a model cannot play {step!r}; that step is for a fake runtime")


def _is_on_the_side(request: ModelRequest) -> bool:
    agent = request.headers.get("user-agent", "").lower()
    is_toolless = not request.tools and agent.startswith(_ASK_ON_THE_SIDE)
    return is_toolless or request.prompt.startswith(_TITLE_PROMPT)
