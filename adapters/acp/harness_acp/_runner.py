"""Which child runs an attempt: one for each session, replaced when it is behind."""

import tempfile
from functools import partial

from msgspec.structs import replace

from harness_acp._agent import Agent
from harness_acp._session import Session, can_continue
from harness_acp._turn import Turn
from harness_protocol import (
    Attempt,
    AttemptResult,
    AuthState,
    Harness,
    HarnessContext,
    HarnessSettings,
    HostError,
    HostLink,
    Report,
)
from harness_protocol.errors import AuthError, SelectionError
from harness_protocol.transport import Pool


class Runner:
    def __init__(self, owner: Harness, context: HarnessContext, settings: HarnessSettings) -> None:
        self._make = partial(Agent, owner, context, settings)
        self._pool: Pool[Agent] = Pool(context, settings)

    async def run(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        result, lost = await self._try(attempt, host, rebuild=False)
        if lost:
            result, _ = await self._try(attempt, host, rebuild=True)
        return result

    async def inspect(self) -> Report:
        """Only an open session tells the models, and whether the agent wants a login."""
        with tempfile.TemporaryDirectory() as cwd:
            async with self._pool.lease(object(), partial(self._make, cwd)) as agent:
                self._pool.retire(agent)
                program = agent.command[0]
                try:
                    await agent.new_session({"cwd": cwd, "mcpServers": []})
                except AuthError as error:
                    return Report(program=program, auth=AuthState("missing", error.message))
                models = agent.models.values if agent.models else ()
                auth = AuthState("ready", "the agent's own login or key")
                return Report(program=program, auth=auth, models=models)

    async def reset(self, session: str) -> None:
        for agent in self._pool.children(session):
            self._pool.retire(agent)

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _try(
        self, attempt: Attempt, host: HostLink, *, rebuild: bool
    ) -> tuple[AttemptResult, bool]:
        """The result, and whether the bound session turned out to be gone."""
        key = object() if attempt.session is None else attempt.session
        for agent in self._pool.children(key):
            if rebuild or not can_continue(agent, attempt):
                self._pool.retire(agent)
                await agent.aclose()  # It must have stopped writing before another one loads.
        async with self._pool.lease(key, partial(self._make, attempt.workspace)) as agent:
            if attempt.session is None:
                self._pool.retire(agent)
            session = Session(agent, attempt, host)
            try:
                prompt = await self._set_up(agent, session, attempt, rebuild=rebuild)
            except HostError as error:
                return error.as_result(replay_safe=True), False
            turn = Turn(agent, attempt, host)
            model = agent.models and agent.models.current
            result = await turn.run(prompt)
            if session.resumed and turn.session_lost:
                return result, True
            if result.status == "completed":
                await session.confirm(compacted=turn.translator.compacted)
            if agent.models and (current := agent.models.current) and current != model:
                result = replace(result, model=current.removeprefix(f"{attempt.route.provider}/"))
            return result, False

    async def _set_up(
        self, agent: Agent, session: Session, attempt: Attempt, *, rebuild: bool
    ) -> object:
        if attempt.images and not agent.can.prompt_capabilities.image:
            raise SelectionError(f"{agent.name} takes no images; send none, or use another runtime")
        try:
            await session.open(rebuild=rebuild)
            return await session.prepare()
        except BaseException as error:
            if not (session.resumed and isinstance(error, SelectionError)):
                self._pool.retire(agent)  # Nobody knows what state its session is in.
            raise
