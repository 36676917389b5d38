"""Layers and where they live: the cache, the stores, and the helper that shows them as files."""
