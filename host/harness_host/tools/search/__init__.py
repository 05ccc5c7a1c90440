"""Tool search and code mode, which keep a large set of tools out of the model's context."""
