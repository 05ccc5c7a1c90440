"""AG-UI, the protocol of chat front ends, as one route."""

from harness_host.http._ag_ui._run import ROUTE

__all__ = ["ROUTE"]
