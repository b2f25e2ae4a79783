"""Sharing a data set out between learners."""
