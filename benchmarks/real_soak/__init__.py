"""The soak on the real programs: `python -m benchmarks.real_soak`.

A supervisor makes a seeded `plan` of acts, serves the scripted `model`, and runs the host in a
`worker` process, which it kills a few times. The worker plays the `acts` and sends `records` of
what it saw. The supervisor gathers those in a `ledger`, where the `checks` judge them.

The package `durable` is a second soak, of submitted turns, and is built from these parts. The
package `cluster` runs that one on several machines.
"""
