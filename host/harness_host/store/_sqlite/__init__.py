"""The store of one machine: a SQLite database, and file locks beside it."""
