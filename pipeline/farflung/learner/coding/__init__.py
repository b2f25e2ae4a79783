"""The arithmetic on one rank's share of a fragment, on its CPU or on its GPU."""
