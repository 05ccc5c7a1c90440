"""Making a host tool from a Python function."""
