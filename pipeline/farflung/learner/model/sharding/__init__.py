"""Which rank holds what of a model, in every kind of parallelism, and moving values between those ranks."""
