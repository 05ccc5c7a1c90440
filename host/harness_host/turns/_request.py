"""A turn's options, checked and laid over its agent's settings."""

from typing import TYPE_CHECKING

from msgspec import Struct

from harness_host._options import TurnOptions, check_values
from harness_host.config import Agent, Config
from harness_host.turns._input import check_prompt, load_images, resolve_workspace
from harness_protocol import Access, Media, Thinking

if TYPE_CHECKING:
    from harness_host._output import Output

DEFAULT_TIMEOUT_SECONDS = 3600
DEFAULT_CONTEXT_TOKENS = 128_000


class Request(Struct, frozen=True, kw_only=True):
    """`prompt` is None for a compaction."""

    prompt: str | None
    options: TurnOptions
    agent: Agent
    workspace: str
    access: Access
    instructions: str
    thinking: Thinking | None
    timeout: float
    context_tokens: int
    images: tuple[Media, ...]
    output: "Output | None"


async def resolve_request(config: Config, prompt: str | None, options: TurnOptions) -> Request:
    """Raises `InputError` or `ConfigError`."""
    check_values(options)
    agent = config.agent(options.get("agent"))
    images = await load_images(options.get("images") or ())
    if prompt is not None:
        check_prompt(prompt, has_images=bool(images))
    output = None
    if (wanted := options.get("output")) is not None:
        from harness_host._output import Output

        output = Output(wanted)
    timeout = options.get("timeout", agent.timeout)
    return Request(
        prompt=prompt,
        options=options,
        agent=agent,
        workspace=resolve_workspace(options.get("workspace") or agent.workspace),
        access=options.get("access") or agent.access,
        instructions=options.get("instructions", agent.instructions) or "",
        thinking=options.get("thinking") or agent.thinking,
        timeout=DEFAULT_TIMEOUT_SECONDS if timeout is None else timeout,
        context_tokens=agent.context_tokens or DEFAULT_CONTEXT_TOKENS,
        images=images,
        output=output,
    )
