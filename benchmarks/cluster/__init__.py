"""What a turn costs on PostgreSQL and Temporal: `python -m benchmarks.cluster`.

A `bench` has the servers, our `worker` and a `bare` Temporal worker, each in its own process.
`dispatch` times the two side by side. `costs` reads a `meter` around several workloads, and
`sizing` works out from those what a large service needs.
"""
