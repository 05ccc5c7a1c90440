"""Finding the plugins that are installed, by their entry points."""

from importlib.metadata import EntryPoint, entry_points

from msgspec import Struct

_GROUP = "harness_host.plugins"
_COMMAND = "harness-host"


class Installed(Struct, frozen=True):
    """A plugin that has not been imported. A `bundled` one comes with harness-host itself."""

    point: EntryPoint
    bundled: bool


def installed_plugins() -> list[Installed]:
    """The bundled plugins come first, so that installing a package cannot displace one."""
    points = entry_points()
    # Find our distribution by its console script, since reading a distribution's name parses all
    # its metadata.
    ours = {point.dist for point in points.select(group="console_scripts", name=_COMMAND)}
    found = (Installed(point, point.dist in ours) for point in points.select(group=_GROUP))
    return sorted(found, key=lambda plugin: (not plugin.bundled, plugin.point.name))
