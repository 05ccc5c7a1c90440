"""`Api`, the base class of the model APIs, and the request that it spells."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from harness_embedded._apis._models import NEW_CLAUDE, levels_of
from harness_embedded._apis._reader import Json, Reader
from harness_embedded._conversation import Message
from harness_protocol import Route, Thinking, ToolSpec

_NOT_PARAMS = ("model", "stream", "input", "messages")


@dataclass(frozen=True, kw_only=True)
class Request:
    """One request to a model, in a form that is the same for every API.

    `quirks` names those of `Api.quirks` that the server has shown.
    """

    route: Route
    instructions: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    thinking: Thinking | None = None
    output_schema: Json | None = None
    quirks: Collection[str] = ()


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

    def body(self, request: Request) -> Json:
        """The request's JSON body, with the route's params on top. A null param removes a field."""
        body = {"model": request.route.model, "stream": True, **self._body(request)}
        spellings = {"topP": "top_p", **self._spellings(request)}
        for name, value in request.route.params.items():
            if isinstance(value, dict) and isinstance(body.get(name), dict):
                body[name] = body[name] | value
            elif name not in _NOT_PARAMS:
                body[spellings.get(name, name)] = value
        return {name: value for name, value in body.items() if value is not None}

    @abstractmethod
    def spell(self, message: Message) -> Iterator[Json]:
        """A message's items in a request. They depend on nothing but the message."""

    @abstractmethod
    def _body(self, request: Request) -> Json: ...

    @abstractmethod
    def _spellings(self, request: Request) -> dict[str, str]:
        """The API's names for those params that it calls something else."""


def effort(thinking: Thinking | None) -> str | None:
    """A thinking level in OpenAI's words."""
    return "none" if thinking == "off" else thinking
