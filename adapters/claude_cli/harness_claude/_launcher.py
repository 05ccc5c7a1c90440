"""Working out how a child should start: on which account, and with which settings."""

from collections.abc import Awaitable, Callable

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
        launch, restrictions = await self.for_route(attempt.route, has_own_key=attempt.credentials)
        restrictions.check(attempt.access)
        if attempt.os_sandbox and (problem := await find_problem(launch.env)):
            raise cannot_start(problem)
        launch, notices = await run_in_thread(self._add_options, launch, attempt)
        for message in (*restrictions.notices(attempt.access), *notices):
            host.emit(Notice(message))
        return launch

    def _add_options(self, launch: Launch, attempt: Attempt) -> tuple[Launch, list[str]]:
        """The launch for the attempt, with notices of instructions left out. This blocks."""
        threads = self._context.state_dir.parent
        project = (
            ProjectInstructions(attempt.workspace, threads)
            if attempt.project_instructions
            else None
        )
        text, notices = (project.text, project.notices) if project else ("", [])
        return launch_with_options(launch, attempt, text, self._context), notices

    async def for_route(
        self, route: Route, *, has_own_key: bool = False
    ) -> tuple[Launch, Restrictions]:
        """How a child would start now. The user may have changed anything since the last turn."""
        launches, restrictions = await run_in_thread(self._prepare, route, has_own_key)
        launch, *fallback = launches
        if fallback:
            if self._probed is None or self._probed[0] != launch.account:
                self._probed = launch.account, (await self._greet(launch)).account.is_missing
            if self._probed[1]:
                return fallback[0], restrictions
        return launch, restrictions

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
