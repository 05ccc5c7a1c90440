"""What models and runtimes a host has to offer."""

from contextlib import suppress

import anyio
from msgspec.structs import replace

from harness_host._harnesses import Harnesses
from harness_host.config import Config
from harness_host.plugins._registry import Registry
from harness_host.selection._selector import Choice, Selector
from harness_protocol import AuthState, Contract, ErrorInfo, Harness, Record, Report, Route, Secrets
from harness_protocol.errors import CrashedError, HostError, SelectionError


class ModelInfo(Record, frozen=True):
    """A model that the config or a provider names. `runtime` is None if none would take it."""

    model: str
    runtime: str | None


class HarnessInfo(Report, frozen=True, kw_only=True):
    """A runtime as it is on this machine. `error` says why it cannot be used."""

    id: str
    label: str
    version: str | None
    contract: Contract
    error: ErrorInfo | None


class Inventory:
    """Lists a host's models and runtimes, and finds out whether each runtime can be used."""

    def __init__(
        self,
        config: Config,
        registry: Registry,
        selector: Selector,
        harnesses: Harnesses,
        secrets: Secrets,
    ) -> None:
        self._config, self._registry, self._selector = config, registry, selector
        self._harnesses, self._secrets = harnesses, secrets

    def models(self) -> list[ModelInfo]:
        return [
            ModelInfo(ref, choice.harness.id if choice else None)
            for ref, choice in self._choices().items()
        ]

    async def harnesses(self) -> list[HarnessInfo]:
        """Inspect every runtime at once, each on the first configured route that selects it."""
        routes: dict[str, Route] = {}
        for choice in filter(None, self._choices().values()):
            routes.setdefault(choice.harness.id, choice.route)
        found: dict[str, HarnessInfo] = {}

        async def inspect(harness: Harness) -> None:
            found[harness.id] = await self.inspect(harness, routes.get(harness.id))

        async with anyio.create_task_group() as group:
            for harness in self._registry.harnesses.values():
                group.start_soon(inspect, harness)
        return [found[id] for id in sorted(found)]

    async def inspect(self, harness: Harness, route: Route | None) -> HarnessInfo:
        """Start the harness's program, as a turn on `route` would. A failure is not raised."""
        report, error = Report(), None
        try:
            report = await self._report(harness, route)
        except HostError as failure:
            error = failure.info
        except Exception as failure:
            error = CrashedError(f"runtime {harness.id} raised {failure!r}").info
        return HarnessInfo(
            id=harness.id,
            label=harness.label or harness.id,
            version=harness.version,
            program=report.program,
            auth=report.auth,
            models=report.models,
            sandbox_problem=report.sandbox_problem,
            contract=harness.contract,
            error=error and replace(error, message=self._secrets.redact(error.message)),
        )

    async def _report(self, harness: Harness, route: Route | None) -> Report:
        self._config.require_harness(harness.id)
        if route is not None:
            route = self._selector.authorize(route)
            self._secrets.add(route.api_key)
        await self._harnesses.open(harness)
        report = await harness.inspect(route)
        provider = self._registry.providers.get(route.provider) if route else None
        if report.auth == AuthState() and provider and provider.auth:
            return replace(report, auth=provider.auth())
        return report

    def _choices(self) -> dict[str, Choice | None]:
        """What each known model would run on, or None where no runtime takes it."""
        choices: dict[str, Choice | None] = {}
        agent = self._config.agent()
        for ref in self._selector.model_refs():
            choices[ref] = None
            with suppress(SelectionError):
                choices[ref] = self._selector.select(ref, agent=agent)
        return choices
