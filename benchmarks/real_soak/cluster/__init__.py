"""The soak of submitted turns on several machines: `python -m benchmarks.real_soak.cluster`.

The jobs, the model, the clients, the workers and most checks are those of the package `durable`.
This one adds a `site` of servers and machines, a `plan` of faults for them, and a `fleet` that
deals those. Its `ledger` and `checks` know of leases, outages and leaks.
"""
