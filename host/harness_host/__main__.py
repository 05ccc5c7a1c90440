"""`python -m harness_host` is the `harness-host` command."""

from harness_host.cli import main

if __name__ == "__main__":
    main(prog_name="harness-host")
