"""Runtime `embedded`: the in-process loop for plain model APIs."""

from harness_embedded._plugin import plugin

__all__ = ["plugin"]
