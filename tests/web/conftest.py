from each_store import reused_database, store_url  # noqa: F401
