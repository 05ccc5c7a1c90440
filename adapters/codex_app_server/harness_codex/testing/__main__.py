"""`python -m harness_codex.testing`, which is how `FakeCodex` starts the fake."""

from harness_codex.testing._command import main

if __name__ == "__main__":
    main(as_module=True)
