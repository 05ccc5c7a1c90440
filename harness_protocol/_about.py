"""The distribution's version. The build reads it here, so start-up need not read metadata."""

__version__ = "0.1.0"
