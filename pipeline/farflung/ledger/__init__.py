"""A run in a store and on a bus: keys, chains, snapshots, and reading a version back."""
