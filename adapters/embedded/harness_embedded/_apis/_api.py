"""`Api`, the base class of the model APIs, and the request that it spells."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from harness_embedded._apis._encoded import Array, Encoded, encode_body
from harness_embedded._apis._models import NEW_CLAUDE, levels_of
from harness_embedded._apis._reader import Json, Reader
from harness_embedded._conversation import Assistant, Message, has_media
from harness_protocol import Route, Thinking, ToolSpec

_NOT_PARAMS = ("model", "stream", "input", "messages")


@dataclass(frozen=True, kw_only=True)
class Request:
    """One request to a model, in a form that is the same for every API.

    `quirks` names those of `Api.quirks` that the server has shown. The first `settled` messages
    will begin later requests too, so their JSON is left in `encoded`, which may have some of it.
    """

    route: Route
    instructions: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    thinking: Thinking | None = None
    output_schema: Json | None = None
    quirks: Collection[str] = ()
    settled: int = 0
    encoded: Encoded = field(default_factory=Encoded)

    @property
    def has_media(self) -> bool:
        return self.encoded.has_media or any(map(has_media, self.messages[self.encoded.count :]))


class Api(ABC):
    """One model API: where to send a request, how to build its body, and how to read the reply.

    `sdk` names the vendor's package that sends the request. `key_header`, if set, names a header
    that must carry the API key. `quirks` has the demands that only some servers make, each with the
    words by which a refusal reveals it.
    """

    sdk: ClassVar[str]
    path: ClassVar[str]
    reader: ClassVar[type[Reader]]
    key_header: ClassVar[str | None] = None
    quirks: ClassVar[Mapping[str, str]] = {}

    def root(self, base_url: str) -> str:
        """The URL that `path` is under."""
        return base_url.rstrip("/")

    def levels(self, route: Route) -> list[Thinking]:
        """The thinking levels that are worth asking for."""
        return levels_of(route.model)

    def levels_limited_by(self, route: Route) -> str:
        """For a notice: the setting that rules out some levels, if there is one."""
        return ""

    def binds_thoughts(self, model: str) -> bool:
        """Whether the model's thoughts are void once anything before them has changed."""
        return NEW_CLAUDE.search(model) is not None

    def body(self, request: Request) -> bytes:
        """The request's JSON body, with the route's params on top. A null param removes a field."""
        body = {"model": request.route.model, "stream": True, **self._body(request)}
        spellings = {"topP": "top_p", **self._spellings(request)}
        for name, value in request.route.params.items():
            if isinstance(value, dict) and isinstance(body.get(name), dict):
                body[name] = body[name] | value
            elif name not in _NOT_PARAMS:
                body[spellings.get(name, name)] = value
        return encode_body({name: value for name, value in body.items() if value is not None})

    def _conversation(self, request: Request, *first: Json) -> Array:
        """The array of the messages' items, after the `first` ones."""
        messages, done, route = request.messages, request.encoded, request.route
        pads = done.needs_padding or self._needs_padding(messages[done.count :], request.quirks)
        if pads != done.is_padded:
            done.restart(is_padded=pads)
        ends = (end for end in range(request.settled, done.count, -1) if _ends(messages[end - 1]))
        if new := messages[done.count : next(ends, 0)]:
            done.add(new, self._spell(new, route, pads))
            done.needs_padding |= self._needs_padding(new, ())
        return done.between(first, self._spell(messages[done.count :], route, pads))

    def _needs_padding(self, messages: Sequence[Message], quirks: Collection[str]) -> bool:
        """Whether every reply of a request with these messages must have a thought, if empty."""
        return False

    @abstractmethod
    def _spell(self, messages: Sequence[Message], route: Route, pads: bool) -> Iterator[Json]:
        """The messages' items. Those after an answer must not depend on those before it."""

    @abstractmethod
    def _body(self, request: Request) -> Json: ...

    @abstractmethod
    def _spellings(self, request: Request) -> dict[str, str]:
        """The API's names for those params that it calls something else."""


def _ends(message: Message) -> bool:
    """Whether it is an answer, after which the conversation can be cut in two."""
    return isinstance(message, Assistant) and not message.calls


def effort(thinking: Thinking | None) -> str | None:
    """A thinking level in OpenAI's words."""
    return "none" if thinking == "off" else thinking
