"""The plugins that are distributed with the host: each id, and the module that has its `plugin`.

This repeats our entry points, since looking those up reads a file of every installed package and
would take a tenth of a host's start. It is outside `harness_host`, which names no harness.
"""

BUNDLED = {
    "acp": "harness_acp",
    "claude-cli": "harness_claude",
    "codex": "harness_codex",
    "embedded": "harness_embedded",
    "stdio": "harness_protocol.stdio",
}
