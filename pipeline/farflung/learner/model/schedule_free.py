"""Schedule-free optimizers (arXiv 2405.15682), as the `schedulefree` package has them.

Their state holds further sequences of the weights, and their parameter groups hold what other optimizers keep in their
state. The model is at one point between the sequences in `train()`, and at another in `eval()`. Moving all of them
equally is therefore right in either mode.
"""

from typing import Any

SEQUENCES = ("x", "y", "z")
MODE = "train_mode"
"""Says where this process's model is, so it belongs to the script, and is never restored."""
COUNTERS = {"k": 0, "weight_sum": 0.0, "lr_max": -1.0}
"""As they begin. They describe the state: an old `k` beside new moments would make the first steps far too long."""


def is_schedule_free(optimizer: Any) -> bool:
    named = any("schedulefree" in kind.__name__.lower() for kind in type(optimizer).__mro__)
    return named or any(MODE in group and "weight_sum" in group for group in optimizer.param_groups)


def restart_counters(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        group.update({key: value for key, value in COUNTERS.items() if key in group})
