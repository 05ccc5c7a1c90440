"""The tools of the config's MCP servers."""
