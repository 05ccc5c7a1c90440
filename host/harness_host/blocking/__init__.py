"""The host for code that is not async: the same methods, with no `await`, from any thread."""

from harness_host.blocking._handles import Host, Session, Turn

__all__ = ["Host", "Session", "Turn"]
