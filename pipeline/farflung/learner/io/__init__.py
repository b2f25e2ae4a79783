"""A learner's background work. It decides nothing, and reports events."""
