"""A whole run on one machine."""
