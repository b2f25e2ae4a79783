"""Wall-clock time to a given held-out loss, over wide-area links."""
