"""Reference models, with their data."""
