"""A synchronizer's decisions: calls, quorum, grace, guards and weights."""
