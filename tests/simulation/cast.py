"""Who takes part in every seed, and what a broken promise raises."""

LEARNERS = ("a", "b", "c")
SYNCHRONIZERS = ("s1", "s2")


class ViolationError(AssertionError):
    pass
