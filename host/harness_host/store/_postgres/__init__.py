"""The store that machines share: one schema of a PostgreSQL database."""
