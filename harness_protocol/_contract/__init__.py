"""The interfaces of harnesses and plugins. `harness_protocol` exports them."""
