"""What a program holds: `Host`, `Session` and `Turn`. `harness_host` exports them."""
