"""A bundled adapter as a stdio harness: `served.py RUNTIME SETTINGS_JSON`."""

import sys

import msgspec

from harness_acp._harness import AcpHarness
from harness_claude import ClaudeHarness
from harness_embedded._harness import EmbeddedHarness
from harness_embedded._settings import read_settings
from harness_protocol import HarnessSettings, __version__, serve

if __name__ == "__main__":
    runtime, settings = sys.argv[1], msgspec.json.decode(sys.argv[2], type=HarnessSettings)
    if runtime == "embedded":
        harness = EmbeddedHarness(read_settings({}))
    elif runtime == "claude-cli":
        harness = ClaudeHarness(settings)
    else:
        harness = AcpHarness(runtime, settings)
    harness.version = __version__
    serve(harness)
