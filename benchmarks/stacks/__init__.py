"""Training stacks under `farflung run`, unchanged."""
