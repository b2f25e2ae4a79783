"""A run's curves and events in its store."""
