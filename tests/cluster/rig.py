"""Several machines on this one, which share only their servers and one folder. It needs root."""

import os
from contextlib import ExitStack
from urllib.parse import urlsplit

from .machine import Machine


def cluster_config(model, codex, postgres_url, temporal_address=None):
    """A config for real Codex on a scripted model. With no address, it has PostgreSQL alone."""
    config = model.config("codex", codex) | {"store": {"url": postgres_url}}
    if temporal_address:
        queue = f"cluster-{os.urandom(6).hex()}"
        config["engine"] = {"temporal": {"address": temporal_address, "taskQueue": queue}}
    return config


class Cluster:
    """Makes machines that all have `config`. Leaving its block kills all that runs on them.

    So does the death of this process. The config's servers must be on loopback, so a `Host` out
    here can use the same config. Keep `folder` out of /tmp, where Codex drops features.
    """

    def __init__(self, folder, config):
        self.config, self.machines = config, {}
        self.shared, self.logs = folder / "shared", folder / "logs"
        self._homes, self._stack = folder / "machines", ExitStack()
        for path in (self.shared, self.logs):
            path.mkdir(parents=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def machine(self, name, config=None):
        """Add a machine, and boot it. `config` replaces top-level keys on this one."""
        config = self.config | (config or {})
        machine = Machine(self._homes / name, _ports(config), config, self.logs)
        self.machines[name] = machine
        self._stack.callback(machine.close)
        machine.boot()
        return machine

    def report(self):
        """All that the programs have printed."""
        logs = ((path.name, path.read_text()) for path in sorted(self.logs.iterdir()))
        return "\n".join(f"--- {name}\n{text}" for name, text in logs if text)


def _ports(config):
    urls = {
        "postgres": config["store"]["url"],
        "model": config["models"]["providers"]["local"]["baseUrl"],
    }
    if temporal := config.get("engine", {}).get("temporal"):
        urls["temporal"] = f"//{temporal['address']}"
    return {server: urlsplit(url).port for server, url in urls.items()}
