"""One try of a turn on one model and one runtime: prepared, run, and judged."""

import logging
from typing import TYPE_CHECKING

import anyio
import anyio.lowlevel
from msgspec import Struct

from harness_host._calls import call
from harness_host._selection import Choice
from harness_host._services import Services
from harness_host._tracing import Span
from harness_host.tools._pipeline import Pipeline
from harness_host.tools._policy import Policy
from harness_host.turns._backlog import Backlog
from harness_host.turns._link import Link
from harness_host.turns._mirror import Mirror
from harness_host.turns._needs import require_contract
from harness_host.turns._outlet import Outlet
from harness_host.turns._people import People
from harness_host.turns._projection import Projection
from harness_host.turns._prompt import build_prompt, paragraphs
from harness_host.turns._request import Request
from harness_host.turns._thread import Thread
from harness_host.turns._watcher import Watcher
from harness_protocol import Attempt, AttemptResult, AttemptSummary, Route, Tool, classify_outcome
from harness_protocol.errors import HostError, ProtocolError
from harness_protocol.hooks import OutputEvent, PromptEvent, TurnContext
from harness_protocol.plan import build_plan

if TYPE_CHECKING:
    from harness_host.tools._surface import Surface

NEVER_BEGAN = ("config", "input", "selection", "handshake", "busy")

log = logging.getLogger("harness_host")


class Shared(Struct, frozen=True, kw_only=True):
    """What a turn lends each of its attempts."""

    turn_id: str
    session: str | None
    services: Services
    request: Request
    outlet: Outlet
    mirror: Mirror
    people: People
    backlog: Backlog
    span: Span


class AttemptRun:
    """Call `prepare`, then `run`, and however those end, `close`."""

    def __init__(self, id: str, choice: Choice, turn: TurnContext, shared: Shared) -> None:
        self.id, self.choice, self.turn, self._shared = id, choice, turn, shared
        self.harness = choice.harness
        self.underway = anyio.Event()
        self.began = self.closed = False
        self.result = AttemptResult(status="interrupted")
        self.thread: Thread | None = None
        self._span = shared.span.of_attempt(choice.route, self.harness.id)
        watcher = Watcher(turn, self._span, shared.backlog)
        self.projection = Projection(
            shared.outlet, lambda key, e: shared.mirror.record(f"{id} {key}", e), watcher.observe
        )
        self._pipeline = Pipeline(
            turn=turn,
            tools={},
            policy=Policy(shared.request.agent.tool_rules),
            hooks=shared.services.hooks,
            approve=shared.people.approve,
            emit=self.projection.emit,
            span_of=watcher.span_of,
        )
        self._surface: Surface | None = None
        self._link: Link | None = None

    @property
    def replay_safe(self) -> bool:
        if not self.began:
            return True
        native_ran = self.projection.native_calls > 0
        streamed = self.projection.messages.delivered and self._shared.outlet.shows_messages
        return self.result.replay_safe and not (native_ran or self._pipeline.acted or streamed)

    @property
    def summary(self) -> AttemptSummary:
        seen, route, outcome = self.projection, self.choice.route, None
        if self.result.status == "completed" and self._shared.request.prompt is not None:
            outcome = classify_outcome(
                text=seen.messages.answer_text, reasoning=seen.reasoning, plan=seen.plan
            )
        return AttemptSummary(
            model=f"{route.provider}/{self.result.model or route.model}",
            runtime=self.harness.id,
            status=self.result.status,
            outcome=None if seen.media else outcome,
            error=self.result.error,
        )

    async def prepare(self) -> Attempt:
        services, request = self._shared.services, self._shared.request
        policy, hooks = self._pipeline.policy, services.hooks
        route = await self._ready_route()
        built = await self._build_prompt()
        visible, surface_instructions = self._offer_tools()
        plan, specs = build_plan(
            route, harness=self.harness.id, context_tokens=request.context_tokens, tools=visible
        )
        for diagnostic in plan.diagnostics:
            log.debug("%s", diagnostic)
        self.thread = thread = Thread(
            attempt_id=self.id,
            harness=self.harness,
            plan=plan,
            turn=self.turn,
            mirror=self._shared.mirror,
            engine=services.engine,
            warn=self._shared.outlet.warn,
        )
        missed = await thread.prepare()
        contract = self.harness.contract
        watched = policy.has_rules or hooks.has("before_tool_call") or hooks.has("after_tool_call")
        return Attempt(
            id=self.id,
            prompt=built.prompt,
            route=route,
            plan=plan,
            workspace=request.workspace,
            access=request.access,
            session=self.turn.session,
            images=request.images,
            instructions=paragraphs(built.instructions, surface_instructions, missed.instructions),
            thinking=request.thinking,
            output_schema=request.output.schema
            if request.output and contract.output_schema
            else None,
            tools=specs,
            check_tools=watched and contract.native_tool_hooks,
            denied_tools=policy.denied_native,
            binding=thread.binding,
            missed=tuple(missed.history),
        )

    async def run(self, attempt: Attempt) -> None:
        assert self.thread is not None
        self._link = link = Link(
            emit=self.projection.emit,
            thread=self.thread,
            people=self._shared.people,
            call_tool=(self._surface or self._pipeline).call,
            check_tool=self._pipeline.check,
            on_bound=self.underway.set,
        )
        work = self.harness.compact
        if self._shared.request.prompt is not None:
            work = self.harness.run
            names = tuple(tool.name for tool in attempt.tools)
            sent = PromptEvent(self.turn, attempt.prompt, attempt.instructions, names)
            await self._shared.services.hooks.observe("llm_input", sent)
        await anyio.lowlevel.checkpoint_if_cancelled()
        self.began = True
        if not self.thread.is_native or attempt.binding is not None:
            self.underway.set()
        with self._span.current():
            result = await call(work, attempt, link)
        if not isinstance(result, AttemptResult) or (
            result.status == "failed" and not result.error
        ):
            raise ProtocolError(
                f"runtime {self.harness.id} must return an AttemptResult, with any error in it"
            )
        self.result = result

    def fail(self, error: HostError) -> None:
        self.result = error.as_result(replay_safe=error.kind in NEVER_BEGAN)

    def cancel_calls(self) -> None:
        if self._link is not None:
            self._link.cancel()

    async def close(self) -> None:
        self.closed = True
        self.underway.set()
        if self._link is not None:
            await self._link.aclose()
        if self._surface is not None:
            await self._surface.aclose()
        seen, completed = self.projection, self.result.status == "completed"
        seen.close()
        if completed:
            seen.messages.complete()
        if self.thread is not None and (completed or seen.model_spoke):
            self.thread.confirm()
        self._span.set_usage(seen.usage)
        self._span.set({"gen_ai.response.model": self.result.model})
        self._span.end(self.result.error.kind if self.result.error else None)
        if self.began and self._shared.request.prompt is not None:
            output = OutputEvent(self.turn, seen.messages.answer_text, seen.usage)
            self._shared.backlog.add("llm_output", output)

    async def _ready_route(self) -> Route:
        services = self._shared.services
        route = services.selector.authorize(self.choice.route)
        services.secrets.add(route.api_key)
        services.secrets.add_named(route.headers)
        services.config.require_harness(self.harness.id)
        await services.open(self.harness)
        await self.harness.negotiate()
        return route

    async def _build_prompt(self) -> PromptEvent:
        services, request, policy = (
            self._shared.services,
            self._shared.request,
            self._pipeline.policy,
        )
        tools = await services.tools(tuple(request.options.get("tools") or ()))
        allowed = (name for name in tools if not policy.refusal(name))
        built = await build_prompt(
            services.hooks, self.turn, request, allowed, self.harness.contract
        )
        self._pipeline.tools = {name: tools[name] for name in built.tools}
        require_contract(
            self.harness,
            request,
            built.tools,
            policy,
            has_tool_hooks=services.hooks.has("before_tool_call"),
            has_engine=services.engine.is_custom,
        )
        return built

    def _offer_tools(self) -> tuple[list[Tool], str]:
        """The tools that the model sees, and what it must be told to reach the others."""
        agent, tools = self._shared.request.agent, list(self._pipeline.tools.values())
        if not (agent.tool_search or agent.code_mode or agent.local_model_lean):
            return tools, ""
        from harness_host.tools._surface import Surface

        self._surface = Surface(
            tools, agent, self._pipeline.call, self.harness.contract.reserved_names
        )
        return self._surface.visible, self._surface.instructions
