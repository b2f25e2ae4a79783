"""`farflung.load`."""

import os

from torch import nn

from farflung.learner.published_shards import PublishedShards
from farflung.learner.version import Version
from farflung.ledger.journal.scores import resolve
from farflung.ledger.journal.writer import JournalWriter
from farflung.ledger.ledger import Ledger


def load(model: nn.Module, *, store: str | os.PathLike[str] | None = None, checkpoint: str | None = None) -> Version:
    """Put a run's newest published weights, or a checkpoint's, into `model`. Needs the store alone.

    Names and shapes must be the run's; precision and `requires_grad` may differ. On an error the model is untouched.
    Tensors that the run was started to ignore are left alone. Returns which version that was.
    """
    ledger = Ledger.open(store)
    shards = PublishedShards(ledger, model, checkpoint and resolve(ledger, checkpoint), exact=False)
    shards.fill_model()
    return Version.of(shards.version, JournalWriter(ledger, "evaluator"))
