"""`harness-host store copy`: moving a SQLite store into PostgreSQL."""

from harness_host.store._copy._copy import CopyReport, copy_store

__all__ = ["CopyReport", "copy_store"]
