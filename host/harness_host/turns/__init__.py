"""A turn's way: resolve route → select runtime → prepare attempt → run → settle."""
