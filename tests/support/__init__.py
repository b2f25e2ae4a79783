"""What tests and benchmarks share: real servers, a faulty network, and waiting."""
