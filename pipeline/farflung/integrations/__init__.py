"""Trainers, stacks and `farflung run`. A trainer's module needs that trainer installed."""
