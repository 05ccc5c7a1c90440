"""Running turns. To follow one, read these modules in this order:

- `_scheduler` accepts a `TurnSpec`, and gives each session to one turn at a time.
- `_runner` takes the turn through its states, and stores its result.
- `_fallback` tries one model after another.
- `_attempt` makes one such try. It is where `Harness.run` is called.
- `_prepare` builds the `Attempt` that the harness is given.
- `_projection` puts the harness's events in order, for `_event_log` and `_transcript`.
- `_writer` stores those.

A submitted turn is stored by `_submit`, claimed by `_worker` and run by `_submitted`. Any process
follows it with `_tracker`.
"""
