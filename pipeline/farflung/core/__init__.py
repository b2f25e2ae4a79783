"""Settings, layout, records and round logic. Nothing here does I/O or reads a clock."""
