"""The soak of submitted turns: `python -m benchmarks.real_soak.durable`.

A `supervisor` makes a seeded `plan` of jobs, and serves the scripted `model`. Its `clients` submit,
read, answer, steer and interrupt the turns, each in a process of its own. A `fleet` of `worker`
processes runs them, while it is killed, frozen and drained. Every process sends `records` of what
it did and saw. The supervisor gathers those in a `ledger`, where the `checks` judge them.
"""
