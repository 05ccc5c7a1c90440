"""The config file: its shape, how it is read, and what it means."""

from harness_host.config._agents import Agent, Scope, model_key
from harness_host.config._config import Config, load_config
from harness_host.config._schema import config_schema
from harness_host.config._shape import (
    CodeMode,
    McpServer,
    StoreSettings,
    TemporalSettings,
    Tls,
    ToolRules,
    ToolSearch,
)

__all__ = [
    "Agent",
    "CodeMode",
    "Config",
    "McpServer",
    "Scope",
    "StoreSettings",
    "TemporalSettings",
    "Tls",
    "ToolRules",
    "ToolSearch",
    "config_schema",
    "load_config",
    "model_key",
]
