"""What models and runtimes a host has to offer."""

from contextlib import suppress

import anyio
from msgspec.structs import replace

from harness_host._services import Services
from harness_protocol import AuthState, Contract, ErrorInfo, Harness, Record, Report, Route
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


def list_models(services: Services) -> list[ModelInfo]:
    return [
        ModelInfo(ref, selected[0] if selected else None)
        for ref, selected in _selections(services).items()
    ]


async def list_harnesses(services: Services) -> list[HarnessInfo]:
    """Greet every program at once, each on the first configured route that selects it."""
    routes = dict(reversed(list(filter(None, _selections(services).values()))))
    found: dict[str, HarnessInfo] = {}

    async def inspect(harness: Harness) -> None:
        found[harness.id] = await inspect_harness(services, harness, routes.get(harness.id))

    async with anyio.create_task_group() as group:
        for harness in services.registry.harnesses.values():
            group.start_soon(inspect, harness)
    return [found[id] for id in sorted(found)]


async def inspect_harness(services: Services, harness: Harness, route: Route | None) -> HarnessInfo:
    report, error = Report(), None
    try:
        report = await _report(services, harness, route)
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
        contract=harness.contract,
        error=error and replace(error, message=services.secrets.redact(error.message)),
    )


async def _report(services: Services, harness: Harness, route: Route | None) -> Report:
    services.config.require_harness(harness.id)
    if route is not None:
        route = services.selector.authorize(route)
        services.secrets.add(route.api_key)
    await services.open(harness)
    report = await harness.inspect(route)
    provider = services.registry.providers.get(route.provider) if route else None
    if report.auth == AuthState() and provider and provider.auth:
        return replace(report, auth=provider.auth())
    return report


def _selections(services: Services) -> dict[str, tuple[str, Route] | None]:
    selections: dict[str, tuple[str, Route] | None] = {}
    agent = services.config.agent()
    for ref in services.selector.model_refs():
        selections[ref] = None
        with suppress(SelectionError):
            choice = services.selector.select(ref, agent=agent)
            selections[ref] = choice.harness.id, choice.route
    return selections
