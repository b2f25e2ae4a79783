"""The `farflung` command."""
