"""`farflung.follow`."""

import logging
import math
import os
from collections.abc import Iterator
from functools import partial

from torch import nn

from farflung.learner.published_shards import PublishedShards
from farflung.learner.version import Version
from farflung.ledger.checkpoints import published
from farflung.ledger.connecting import ABSENCE_S, ride_out
from farflung.ledger.journal.pages import Journal
from farflung.ledger.journal.writer import JournalWriter
from farflung.ledger.ledger import UNREADABLE, Ledger
from farflung.ledger.weights import PublishedModel
from farflung.protocol.work import work_in
from farflung.schema.control import Checkpoint, ControlState
from farflung.schema.errors import NotFoundError, UnavailableError, UsageError
from farflung.schema.journal import key_of
from farflung.schema.records import Commit
from farflung.transport.runtime import Outage, Runtime
from farflung.transport.store.interface import MissingError

log = logging.getLogger(__name__)

SHORTEST_REST_S, LONGEST_REST_S = 0.1, 5.0
SWEEPS = 4


def follow(
    model: nn.Module, store: str | os.PathLike[str] | None = None, every_tokens: float | None = None
) -> Iterator[Version]:
    """Put a run's published weights into `model` as they come, and yield each version. Needs the store alone.

    It skips the versions that the caller was too slow for, but no checkpoint that lacks what the caller logs. It always
    yields the final version last, and then ends.

    Args:
        model: As for `load`.
        store: The run. By default `FARFLUNG_STORE`.
        every_tokens: Wait until the run's count has passed the next multiple of this.
    """
    if every_tokens is not None and not (isinstance(every_tokens, int | float) and 1 <= every_tokens < math.inf):
        raise UsageError(f"every_tokens must be a number, 1 or more, not {every_tokens!r}")
    runtime = Runtime()
    return iter(
        _Follower(ride_out(partial(Ledger.open, store), runtime, runtime.now() + ABSENCE_S), model, every_tokens)
    )


class _Follower:
    def __init__(self, ledger: Ledger, model: nn.Module, every_tokens: float | None) -> None:
        self._ledger, self._model, self._every_tokens = ledger, model, every_tokens
        self._held: PublishedShards | None = None
        self._yielded: PublishedModel | None = None
        self._newest: PublishedModel | None = None
        """The last that was the run's newest when we read it."""
        self._logged: set[str] = set()
        self._visited: set[str] = set()
        self._waiting: tuple[object, list[Checkpoint]] = (None, [])

    def __iter__(self) -> Iterator[Version]:
        ledger, outage = self._ledger, Outage(log, "the store", "Following goes on when it is back")
        writer, news_at = JournalWriter(ledger, "evaluator"), ledger.runtime.now()
        furthest = 0
        while True:
            try:
                finished = self._catch_up()
            except (UnavailableError, MissingError) as error:  # the second when clean-up has overtaken us
                outage.failed(error)
            else:
                outage.worked()
                if self._held and self._held.version is not self._yielded:
                    self._held.fill_model()
                    self._yielded, news_at = self._held.version, ledger.runtime.now()
                    in_turn = self._yielded is self._newest or sum(self._yielded.versions) >= furthest
                    furthest = max(furthest, sum(self._yielded.versions))
                    yield (version := Version.of(self._yielded, writer, in_turn))
                    self._logged |= version._logged
                elif finished:
                    writer.try_to_flush()
                    return
            # Requests cost money, so the looks grow rarer while nothing comes.
            ledger.runtime.sleep(min(LONGEST_REST_S, SHORTEST_REST_S + (ledger.runtime.now() - news_at) / 10))

    def _catch_up(self) -> bool:
        """Read the next version that is to be yielded, if any. Returns whether no other will follow."""
        ledger = self._ledger
        ledger.fence.check()
        control, genesis = ledger.control(), ledger.genesis()  # first, so that a finished run shows its last versions
        finished = control.finished(len(genesis.hashes) if genesis else 0)
        if not genesis:
            return finished
        if self._visit_checkpoint(control):
            return False
        if self._held is None:
            self._held = PublishedShards(ledger, self._model, None, exact=True)
        elif self._is_due(self._held.version, targets := published(ledger)) or finished:
            self._held.move_to(self._at_one_moment(targets))
        else:
            return finished
        self._newest = self._held.version
        return finished

    def _visit_checkpoint(self, control: ControlState) -> bool:
        """Read the oldest that is still to be evaluated, if there is one."""
        unvisited = [one for one in control.checkpoints.values() if key_of(one.versions) not in self._visited]
        if self._waiting[0] != (asked := ([one.versions for one in unvisited], set(self._logged))):
            scores = Journal(self._ledger).scores() if unvisited else {}
            lacking = [
                one for one in unvisited if not (has := scores.get(key_of(one.versions))) or self._logged - has.keys()
            ]
            self._waiting = asked, sorted(lacking, key=lambda one: sum(one.versions))
        for checkpoint in self._waiting[1]:
            try:
                if self._held is None:
                    self._held = PublishedShards(self._ledger, self._model, checkpoint.name, exact=True)
                else:
                    self._held.move_to(published(self._ledger, checkpoint.name), checkpoint)
            except (NotFoundError, *UNREADABLE) as error:
                log.warning("checkpoint %s is skipped: %s", checkpoint.name, error)
                self._visited.add(key_of(checkpoint.versions))
                continue
            self._visited.add(key_of(checkpoint.versions))
            if self._held.version is not self._yielded:
                return True
        return False

    def _is_due(self, held: PublishedModel, targets: list[Commit]) -> bool:
        last = self._newest or self._yielded
        if last is None or held is not self._yielded:  # an outage has left it part of the way
            return True
        if tuple(targets) == last.commits or self._every_tokens is None:
            return tuple(targets) != last.commits
        tokens = work_in(targets).tokens
        return tokens < last.tokens or tokens // self._every_tokens > last.tokens // self._every_tokens

    def _at_one_moment(self, targets: list[Commit]) -> list[Commit]:
        """Two equal sweeps show that. In a run that is too quick for any, the fragments are a sweep apart at most."""
        for _ in range(SWEEPS):
            targets, before = published(self._ledger), targets
            if targets == before:
                break
        return targets
