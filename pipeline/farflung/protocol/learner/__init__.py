"""A learner's decisions: when to send, adopt, reset and leave. Read `states` first, and then `machine`."""
