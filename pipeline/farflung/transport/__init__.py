"""The store and the bus. Nothing here knows about training."""
