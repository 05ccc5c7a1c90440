"""Building the `Attempt` that a harness is given: its route, prompt, tools and history."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, cast

import msgspec
from msgspec.structs import asdict, replace

from harness_host._harnesses import Harnesses
from harness_host._spec import TurnSettings, by_name
from harness_host.config import Config
from harness_host.config._tool_policy import matches_tool
from harness_host.plugins._context_engine import GuardedEngine
from harness_host.plugins._hooks import Hooks
from harness_host.selection._selector import Choice, Selector
from harness_host.tools._attachments import Attachments, paragraphs
from harness_host.tools._pipeline import Pipeline
from harness_host.turns._binding import ThreadBinding
from harness_host.turns._budget import Budget
from harness_host.turns._changes import Changes
from harness_host.turns._credentials import fetch_key
from harness_host.turns._requirements import Requirements, require_credentials
from harness_host.turns._schemas import plan_attempt, usable_names, with_plain_roots
from harness_protocol import Attempt, Continuation, Harness, Route, Secrets, Tool, plain_text
from harness_protocol.hooks import PromptEvent, TurnContext

if TYPE_CHECKING:
    from harness_host._launcher import LaunchedHarness, Visit
    from harness_host.tools.mcp._servers import McpServers
    from harness_host.tools.search._router import ToolRouter

CatchUp = Callable[[], Awaitable[tuple[str, Continuation]]]
"""Acts on the answers of a parked turn. Returns the news as one message, and in parts."""

log = logging.getLogger("harness_host")


class Preparer:
    """Prepares the attempts of every turn of a host. It keeps nothing from one to the next."""

    def __init__(
        self,
        *,
        config: Config,
        selector: Selector,
        harnesses: Harnesses,
        hooks: Hooks,
        engine: GuardedEngine,
        plugin_tools: Mapping[str, Tool],
        mcp: "McpServers | None",
        secrets: Secrets,
    ) -> None:
        self._config, self._selector, self._harnesses = config, selector, harnesses
        self._hooks, self._engine, self._secrets = hooks, engine, secrets
        self._plugin_tools, self._mcp = plugin_tools, mcp
        self.require_contract = Requirements(config, hooks, engine).check

    async def prepare(
        self,
        id: str,
        choice: Choice,
        context: TurnContext,
        settings: TurnSettings,
        *,
        thread: ThreadBinding,
        pipeline: Pipeline,
        budget: Budget,
        secrets: Secrets,
        changes: Changes,
        cleanup: AsyncExitStack,
        catch_up: CatchUp | None = None,
    ) -> tuple[Attempt, "ToolRouter | None"]:
        """Build the attempt, and give `pipeline` the tools that the attempt may call.

        If the agent hides its tools behind a search, the `ToolRouter` that does so is returned too.
        Raises a `HostError` if the attempt cannot run on the chosen runtime. `secrets` are the
        turn's, and `cleanup` is closed when the attempt ends.
        """
        harness, policy = choice.harness, settings.agent.tool_policy
        own_key = await fetch_key(settings.credentials, context) if settings.credentials else None
        secrets.add(own_key, of_tenant=True)
        route = await self._open_route(choice, own_key)
        visit = None
        if settings.launched:  # Only now do we know on which machine the turn runs.
            settings, visit = await self._place(id, harness, settings, changes, cleanup)
        tools = await self.tools(settings.tools)
        allowed = await usable_names(
            [tool for name, tool in tools.items() if not policy.refusal(name)]
        )
        built, in_context = await self._build_prompt(context, settings, allowed, harness)
        pipeline.tools = {name: tools[name] for name in built.tools}
        pipeline.for_child = harness.placement == "child process"
        pipeline.attachments = Attachments(harness.contract.images, settings.context_tokens)
        self.require_contract(harness, settings, built.tools)
        router = await _tool_router(settings, pipeline, harness)
        visible = router.visible if router else list(pipeline.tools.values())
        output = settings.output if harness.contract.output_schema else None
        plan, specs = await plan_attempt(
            route, harness.id, settings.context_tokens, visible, output
        )
        pipeline.aliases = {s.name: t.name for s, t in zip(specs, visible, strict=True)}
        for diagnostic in plan.diagnostics:
            log.debug("%s", diagnostic)
        prompt, images, continuation = built.prompt, settings.images, None
        if catch_up is not None:  # Before the history is read, since that must have the results.
            news, continuation = await catch_up()
            continuation = replace(continuation, prompt=in_context(continuation.prompt))
            prompt = in_context(news)
            images = tuple(m for e in continuation.results for m in e.media if m.is_image)
        missed = await thread.prepare(plan)
        hooked = self._hooks.has("before_tool_call") or self._hooks.has("after_tool_call")
        is_gated = bool(policy.layers) or hooked or budget.calls_left is not None
        features = replace(
            settings.features,
            max_tokens=budget.tokens_left,
            max_tool_calls=budget.calls_left if harness.contract.max_tool_calls else None,
        )
        attempt = Attempt(
            id=id,
            prompt=prompt,
            route=route,
            plan=plan,
            workspace=settings.workspace,
            access=settings.access,
            session=context.session,
            images=images,
            instructions=paragraphs(
                built.instructions,
                *dict.fromkeys(tool.instructions for tool in pipeline.tools.values()),
                router.instructions if router else "",
                missed.instructions,
            ),
            thinking=settings.thinking,
            output_schema=output.schema if output else None,
            tools=specs,
            check_tools=is_gated and harness.contract.native_tool_hooks,
            denied_tools=policy.denied_native,
            binding=thread.binding,
            missed=tuple(missed.history),
            continuation=continuation,
            branch=thread.branch,
            readable=features.skills,
            credentials=own_key is not None,
            **asdict(features),
        )
        if harness.contract.files and settings.spec.kind == "prompt":
            earlier = await thread.transcript.earlier_files()
            if settings.files or earlier:
                from harness_host.turns._attached import TemporaryFolder, with_files

                room, folder = pipeline.attachments.room, visit or TemporaryFolder()
                attaching = with_files(attempt, settings.files, earlier, room, folder)
                attempt = await cleanup.enter_async_context(attaching)
        return attempt, router

    async def tools(self, given: tuple[Tool, ...] = ()) -> dict[str, Tool]:
        """The caller's tools, together with those of plugins and MCP servers, by name."""
        remote = await self._mcp.tools() if self._mcp else ()
        return by_name((*given, *self._plugin_tools.values(), *remote))

    async def visit(self, id: str, harness: Harness, cleanup: AsyncExitStack) -> "Visit":
        """Reach the far side of a harness that has a launcher, until `cleanup` is closed."""
        self._config.require_harness(harness.id)
        await self._harnesses.open(harness)
        return await cleanup.enter_async_context(cast("LaunchedHarness", harness).visit(id))

    async def _place(
        self,
        id: str,
        harness: Harness,
        settings: TurnSettings,
        changes: Changes,
        cleanup: AsyncExitStack,
    ) -> tuple[TurnSettings, "Visit | None"]:
        """Check the turn's folders on the machine of its runtime, and follow its changes there."""
        from harness_host._launcher import FarChanges

        has_prompt = settings.spec.kind == "prompt"
        if harness.id not in settings.launched:
            settings.require_folders()
            if has_prompt:
                changes.follow(settings.workspace)
            return settings, None
        visit = await self.visit(id, harness, cleanup)
        located = await visit.locate(settings.written)
        settings = settings.at(located.paths)
        if has_prompt and located.has_diff:
            changes.follow_far(FarChanges(visit, settings.workspace))
        return settings, visit

    async def _open_route(self, choice: Choice, own_key: str | None) -> Route:
        """Give the route its key, and make the harness ready for it."""
        route = self._selector.authorize(choice.route, own_key)
        self._secrets.add(route.api_key)
        self._secrets.add_named(route.headers)
        self._config.require_harness(choice.harness.id)
        await self._harnesses.open(choice.harness)
        await choice.harness.negotiate()
        if own_key is not None:
            require_credentials(choice.harness)
        return route

    async def _build_prompt(
        self, context: TurnContext, settings: TurnSettings, tools: tuple[str, ...], harness: Harness
    ) -> tuple[PromptEvent, Callable[[str], str]]:
        """The prompt, the instructions and the tools' names, as the plugins have changed them.

        Also returns a function that gives any text what was added around the prompt.
        """
        prompt, instructions = settings.spec.prompt, settings.instructions
        before = after = ""
        if settings.spec.kind == "prompt":
            asked = PromptEvent(context, prompt, instructions, tools)
            # The hook with the highest priority is applied last, so that its instructions win and
            # its context is the outermost.
            for change in reversed(await self._hooks.before_prompt_build(asked)):
                before = paragraphs(change.prepend_context, before)
                after = paragraphs(after, change.append_context)
                instructions = instructions if change.instructions is None else change.instructions
                if change.tools_allow is not None:
                    tools = tuple(name for name in tools if matches_tool(name, change.tools_allow))
        if settings.output is not None and not harness.contract.output_schema:
            schema = msgspec.json.encode(settings.output.schema).decode()
            after = paragraphs(after, f"Answer with JSON alone, matching this schema:\n{schema}")

        def in_context(text: str) -> str:
            return plain_text(paragraphs(before, text, after))

        return PromptEvent(context, in_context(prompt), plain_text(instructions), tools), in_context


async def _tool_router(
    settings: TurnSettings, pipeline: Pipeline, harness: Harness
) -> "ToolRouter | None":
    agent = settings.agent
    if not (agent.tool_search or agent.code_mode or agent.local_model_lean):
        return None
    from harness_host.tools.search._router import ToolRouter

    tools = await with_plain_roots(list(pipeline.tools.values()))
    reserved = harness.contract.reserved_names
    return ToolRouter(
        tools, agent, pipeline.call, reserved, pipeline.call_whole, pipeline.for_model
    )
