"""Finding each attempt its account and a child that is fit to run it."""

import math
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import anyio

from harness_codex._connection import CodexConnection
from harness_codex._guard import Guard
from harness_codex._home import home_path
from harness_codex._launch import Launch, Needs
from harness_codex._program import find_program, why_missing
from harness_codex._routes import Account, accounts_for
from harness_codex._settings import settings_error
from harness_codex._setup import Configuration
from harness_codex._user_files import users_home
from harness_protocol import Attempt, HarnessContext, HarnessSettings, HostError, Route, Waits
from harness_protocol.errors import HandshakeError, SelectionError, StalledError
from harness_protocol.transport import Origin, Pool

# Children that start together on a new home race to create its databases, and the losers exit.
_LOST_THE_RACE = "failed to initialize sqlite state runtime"
_STARTS = 6
# A login that goes into the keyring changes no file, so we can only ask again.
_LOGGED_OUT_SECONDS = 60.0


class Children:
    """The pool of Codex children. `version` is that of the child used last."""

    def __init__(self, context: HarnessContext, settings: HarnessSettings) -> None:
        self._context, self._settings = context, settings
        self.pool = Pool[CodexConnection](context, settings)
        self._logged_out: dict[Account, tuple[Origin, float]] = {}
        self.version: str | None = None

    def spawn_first(self, attempt: Attempt) -> None:
        """Spawn the child that the first attempt is about to `lease`. It starts up meanwhile.

        This does nothing for an attempt that the driver may yet refuse for its skills, its files
        or its temp directory. It raises no `HostError`, since the lease will meet the same one.
        """
        if attempt.skills or attempt.files or attempt.os_sandbox:
            return
        account = accounts_for(attempt.route, self._settings, is_tenant=attempt.credentials)[0]
        guard = Guard.of(attempt)
        with suppress(HostError):
            self.pool.spawn_first((account, guard), partial(self._make, account, guard, Needs()))

    @asynccontextmanager
    async def lease(
        self,
        route: Route,
        guard: Guard,
        workspace: str | None = None,
        is_stale: Callable[[CodexConnection, Configuration], bool] = lambda *_: False,
        *,
        is_tenant: bool = False,
    ) -> AsyncIterator[tuple[CodexConnection, Configuration]]:
        """Borrow a child of the first account that has a credential, or else of the last one.

        A child of which `is_stale` says so is replaced.
        """
        *preferred, last = accounts_for(route, self._settings, is_tenant=is_tenant)
        needs = Needs()
        while True:
            account = next((a for a in preferred if not self._is_logged_out(a)), last)
            self._retire_other_accounts(account)
            make = partial(self._make, account, guard, needs)
            async with AsyncExitStack() as stack:
                connection = await self._borrow(stack, account, (account, guard), make)
                self.version = connection.version
                with Waits.current().before_prompt():
                    found = await connection.setup.read(workspace)
                needs = connection.needs.joined(found.needs)
                is_unfit = (
                    needs != connection.launch.needs
                    or connection.worn_out
                    or is_stale(connection, found)
                )
                if is_unfit or connection.lacks_login:
                    self.pool.retire(connection)
                if is_unfit:
                    continue
                if connection.lacks_login and account != last:
                    until = anyio.current_time() + _LOGGED_OUT_SECONDS
                    self._logged_out[account], needs = (connection.origin, until), Needs()
                    continue
                stack.push_async_callback(self._kill_runaways, connection)
                yield connection, found
                return

    def _make(self, account: Account, guard: Guard, needs: Needs) -> CodexConnection:
        if (program := find_program(self._settings)) is None:
            raise SelectionError(why_missing(self._settings))
        launch = Launch(program, account, needs, self._context, self._settings)
        return CodexConnection(launch, guard, context=self._context, settings=self._settings)

    def _is_logged_out(self, account: Account) -> bool:
        if account not in self._logged_out:
            return False
        origin, until = self._logged_out[account]
        return anyio.current_time() < until and not origin.has_changed()

    def _retire_other_accounts(self, current: Account) -> None:
        """Close the children of a login or a key variable that is no longer the one in use."""
        for child in self.pool.children():
            other = child.account
            is_rival = "route" not in (current.source, other.source)
            if is_rival and (other.source, other.key) != (current.source, current.key):
                self.pool.retire(child)

    async def _borrow(
        self,
        stack: AsyncExitStack,
        account: Account,
        key: Hashable,
        make: Callable[[], CodexConnection],
    ) -> CodexConnection:
        """Borrow a child until `stack` closes. One that lost a race at its start is replaced."""
        starts = 0
        while True:
            try:
                return await stack.enter_async_context(self.pool.lease(key, make, turns=math.inf))
            except HandshakeError as error:
                if _LOST_THE_RACE not in error.message:
                    home = users_home(self._settings)
                    if account.has_private_home(self._settings):
                        home = home_path(self._context.state_dir)
                    raise settings_error(error.message, home) or error from None
                if (starts := starts + 1) == _STARTS:
                    raise

    async def _kill_runaways(self, connection: CodexConnection) -> None:
        """Kill a child that may still be running a turn which has ended, unless others need it."""
        if connection.runaways and self.pool.borrowers(connection) == 1:
            self.pool.retire(connection)
            connection.fail(StalledError(f"{connection.name} did not stop a turn"))
            await connection.aclose()
