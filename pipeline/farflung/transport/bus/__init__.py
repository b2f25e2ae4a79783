"""The message bus, on Redis streams."""
