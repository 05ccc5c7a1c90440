"""The plain data that passes between the host and a harness. `harness_protocol` exports it."""
