"""The most that a run keeps in its bucket, between two clean-ups."""

import math

from farflung.ledger.automatic_checkpoints import AUTO_S
from farflung.protocol.staleness import MAX_AGE
from farflung_services.preflight.rounds import Rounds

ADAM_BYTES = {"exact": 8.0, "bf16": 2.8, "compact": 1.65}
"""Of both moments, after entropy coding."""
RECENT_CHECKPOINTS = 2
"""The newest are always kept, so their snapshots are among the recent ones."""


def save_bytes(rounds: Rounds) -> float:
    return ADAM_BYTES[rounds.settings.save_precision] * rounds.job.parameters if rounds.settings.save_every else 0


def _rounds_a_checkpoint(rounds: Rounds, interval_s: float) -> float:
    job, every = rounds.job, rounds.settings.checkpoint_every_tokens
    if every == "auto":
        return max(1, math.ceil(AUTO_S / interval_s))
    if every is None or not job.tokens_per_step:
        return math.inf
    return max(1.0, every / (job.learners * job.tokens_per_step * interval_s / job.step_s))


def bucket_bytes(rounds: Rounds, interval_s: float) -> float:
    """Each checkpoint has a snapshot of its own, which also lets clean-up go further."""
    job, settings, spacing = rounds.job, rounds.settings, _rounds_a_checkpoint(rounds, interval_s)
    kept = settings.keep_versions + min(settings.snapshot_every, spacing)
    of_checkpoints = math.ceil(kept / spacing)
    snapshots = math.ceil(kept / settings.snapshot_every) + of_checkpoints
    if settings.checkpoint_every_tokens is not None:
        snapshots += max(0, settings.keep_checkpoints - min(of_checkpoints, RECENT_CHECKPOINTS))
    payloads = kept * rounds.down_bytes + (kept + MAX_AGE) * job.learners * rounds.up_bytes
    return job.learners * save_bytes(rounds) + rounds.fragments * (payloads + snapshots * rounds.state_bytes)
