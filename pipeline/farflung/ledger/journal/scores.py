"""What evaluators have measured of checkpoints, and which checkpoint is best by each measure."""

import re
from collections.abc import Iterable, Mapping

from farflung.ledger.journal.pages import Journal
from farflung.ledger.ledger import Ledger
from farflung.schema.control import Checkpoint
from farflung.schema.errors import NotFoundError
from farflung.schema.journal import Scores, key_of

BEST = "best:"
_LOWER_IS_BETTER = re.compile(r"loss|perplexity|error|(\b|_)(ppl|nll|bpb|bpc|mse|mae|wer)(\b|_)", re.IGNORECASE)


def extremes(checkpoints: Iterable[Checkpoint], scores: Scores) -> dict[str, str]:
    """The checkpoint that each `best:METRIC` and `best:METRIC:max` names. Of equals, it is the newest."""
    ranked: dict[str, list[tuple[float, int, bool, str]]] = {}
    for one in checkpoints:
        for metric, value in scores.get(key_of(one.versions), {}).items():
            ranked.setdefault(f"{BEST}{metric}", []).append((value, -sum(one.versions), one.automatic, one.name))
            ranked.setdefault(f"{BEST}{metric}:max", []).append((-value, -sum(one.versions), one.automatic, one.name))
    return {alias: min(entries)[-1] for alias, entries in ranked.items()}


def contenders(checkpoints: Iterable[Checkpoint], scores: Scores) -> Mapping[str, str]:
    """The extremes that someone may want. Only the name says which way a metric is meant, and not every name does."""
    found = extremes(checkpoints, scores).items()
    return {alias: name for alias, name in found if not (alias.endswith(":max") and _LOWER_IS_BETTER.search(alias))}


def resolve(ledger: Ledger, name: str) -> str:
    """The checkpoint that a person means."""
    if not name.startswith(BEST):
        return name
    found = extremes(ledger.control().checkpoints.values(), Journal(ledger).scores())
    if (alias := name.removesuffix(":min")) not in found:
        known = ", ".join(sorted(one.removeprefix(BEST) for one in found if not one.endswith(":max")))
        remedy = f"they have: {known}" if known else "log it with `farflung.follow` first"
        raise NotFoundError(f"no checkpoint has a value for {name.removeprefix(BEST).removesuffix(':max')!r}; {remedy}")
    return found[alias]
