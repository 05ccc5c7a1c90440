"""Handing submitted turns to workers through Temporal.

Temporal only schedules. The store has each turn's data, its place in its session and its owner, so
a signal or an activity that comes twice, or late, does no harm.

- `_engine` is what the host uses. It, `_dispatch` and `_lookup` run on the host's event loop.
- `_client`, `_pollers` and `_workflows` use Temporal's SDK, which needs asyncio and is slow to
  import. They run on a thread of their own.
- `_bridge` has that thread, and carries calls in both directions.
- `_messages` and `_names` define all that Temporal gets to see.
"""
