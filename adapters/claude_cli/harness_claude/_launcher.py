"""Working out how a child should start: on which account, and with which settings."""

from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from harness_claude._account import (
    Account,
    choose_account,
    is_configured,
    tenants_account,
    without_logins,
)
from harness_claude._instructions import ProjectInstructions
from harness_claude._launch import Launch, launch_for
from harness_claude._options import launch_with_options
from harness_claude._restrictions import Restrictions
from harness_claude._sandbox import cannot_start, find_problem
from harness_claude._user import read_user_setup
from harness_claude._wire import Greeting
from harness_protocol import (
    Attempt,
    HarnessContext,
    HarnessSettings,
    HostLink,
    Route,
    run_in_thread,
)
from harness_protocol.errors import ConfigError
from harness_protocol.events import Notice


class Launcher:
    """Makes launches. `greet` starts a child, since only the CLI knows if it has a login."""

    def __init__(
        self,
        context: HarnessContext,
        settings: HarnessSettings,
        greet: Callable[[Launch], Awaitable[Greeting]],
    ) -> None:
        self._context, self._settings, self._greet = context, settings, greet
        self._probed: tuple[Account, bool] | None = None

    async def for_attempt(self, attempt: Attempt, host: HostLink) -> Launch:
        """How a child would start now. The user may have changed anything since the last turn."""
        launches, with_options, notices = await run_in_thread(self._prepare_attempt, attempt)
        chosen = await self._choose(launches)
        if attempt.os_sandbox and (problem := await find_problem(launches[chosen].env)):
            raise cannot_start(problem)
        for message in notices:
            host.emit(Notice(message))
        return with_options[chosen]

    async def for_route(self, route: Route) -> Launch:
        """How a child with no turn to run would start now."""
        launches, _ = await run_in_thread(self._prepare, route, False)
        return launches[await self._choose(launches)]

    async def _choose(self, launches: Sequence[Launch]) -> int:
        """The index of the launch to use: the fallback's, if the first account has no login."""
        launch, *fallback = launches
        if not fallback:
            return 0
        if self._probed is None or self._probed[0] != launch.account:
            self._probed = launch.account, (await self._greet(launch)).account.is_missing
        return 1 if self._probed[1] else 0

    def _prepare_attempt(self, attempt: Attempt) -> tuple[list[Launch], list[Launch], list[str]]:
        """The route's launches, the same with the attempt's options, and notices. This blocks."""
        launches, restrictions = self._prepare(attempt.route, attempt.credentials)
        restrictions.check(attempt.access)
        text, notices = "", restrictions.notices(attempt.access)
        if attempt.project_instructions:
            project = ProjectInstructions(attempt.workspace, self._context.state_dir.parent)
            text, notices = project.text, notices + project.notices
        with_options = [
            launch_with_options(each, attempt, text, self._context) for each in launches
        ]
        return launches, with_options, notices

    def _prepare(self, route: Route, has_own_key: bool) -> tuple[list[Launch], Restrictions]:
        """The launch on the route's account, and one on its fallback if it has one. This blocks."""
        env, config = self._settings.env, self._settings.config
        if has_own_key:
            env = without_logins(env)
        user = read_user_setup(env)
        needs_settings = not (route.base_url and (has_own_key or is_configured(route, env, user)))
        try:
            restrictions = Restrictions(user := user.with_settings())
        except ConfigError as error:
            if needs_settings:
                raise
            restrictions = Restrictions(user := replace(user, settings={}, env={}), error)
        account = (tenants_account if has_own_key else choose_account)(route, env, user)
        launches = [
            replace(
                launch_for(each, user, restrictions, env, config), needs_settings=needs_settings
            )
            for each in filter(None, (account, account.fallback))
        ]
        return launches, restrictions
