"""One rank's part in saving what a restart needs beyond the weights. The protocol says when."""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from torch import Tensor

from farflung.learner.disk_cache import DiskCache
from farflung.learner.model.replica import Replica
from farflung.learner.ranks import messages as m
from farflung.learner.ranks.jobs import RankJobs
from farflung.learner.saves.optimizer_parts import OptimizerParts
from farflung.learner.saves.script_state import ScriptState, lowest_rank_first
from farflung.ledger import bundles
from farflung.ledger.ledger import Ledger
from farflung.protocol.learner import actions as a
from farflung.protocol.learner import events as e
from farflung.schema.errors import FarflungError
from farflung.schema.layout import Piece
from farflung.schema.records import OptimizerSave, Part, Save
from farflung.schema.wire import pack


class Saver:
    _described: OptimizerSave
    """The optimizer's save that is going up."""

    def __init__(self, replica: Replica, ledger: Ledger | None, state: ScriptState, cache: DiskCache) -> None:
        self._replica, self._ranks, self._ledger = replica, replica.ranks, ledger
        self.state, self.parts, self._cache = state, OptimizerParts(replica, ledger, cache), cache
        self._planned: list[tuple[Piece, ...]] = []
        self._held_bytes = 0
        self._shares: dict[int, list[m.StateShare]] = defaultdict(list)
        self._lock = threading.RLock()
        self._last_state: Save | None = None
        self._stored: set[str] = set()
        """On the leader, this name's objects that may be in the store."""
        # Two threads, so that the last state need not wait for a part.
        self._jobs = RankJobs(replica.ranks, "save", 2, "save")

    def begin(self, prefix: Callable[[int], str], data_seed: int, stored: set[str]) -> None:
        """`prefix` gives the start of a save's keys from its serial. `stored` is what earlier processes have left."""
        self._prefix, self._data_seed, self._stored = prefix, data_seed, stored

    def stop(self) -> None:
        self._jobs.queue.stop(0.1)

    def _report(self, job: int, event: e.SaveEvent) -> None:
        if self._ranks.leads:
            self._ranks.report(m.Report(job, event, 1))

    def save_state(self, job: int, action: a.SaveState) -> None:
        """Each rank hands its part to the leader, so that none waits for another."""
        try:
            share = m.StateShare(job, self._ranks.rank, action, self.state.pack(), self.state.own_extra_state())
        except FarflungError as error:
            share = m.StateShare(job, self._ranks.rank, action, b"", {}, error)
        if self._ranks.leads:
            self.receive(share)
        else:
            self._ranks.send([m.LEADER], share)

    def receive(self, share: m.StateShare) -> None:
        with self._lock:
            self._shares[share.job].append(share)
            if len(self._shares[share.job]) == self._ranks.size:
                self._write_state(sorted(self._shares.pop(share.job), key=lambda one: one.rank))

    def _write_state(self, shares: list[m.StateShare]) -> None:
        job, action = shares[0].job, shares[0].action
        errors = [share.error for share in shares if share.error]
        save = Save(
            generation=action.generation,
            steps=action.steps,
            tokens=action.tokens,
            data_seed=self._data_seed,
            states=tuple(share.state for share in shares),
            initial=self.state.initial,
            extra_state=lowest_rank_first([share.extra_state for share in shares]),
        )
        if errors:
            self._report(job, e.SaveFailed(of_optimizer=False, error=errors[0], stored=False))
        elif save == self._last_state:
            self._report(job, e.StateSaved(0))
        else:
            self._last_state = save
            self._replace(job, self._prefix(action.serial) + "state", pack(save), e.StateSaved)

    def save_parts(self, job: int, action: a.SaveParts) -> None:
        io_ranks = self._replica.io_ranks
        try:
            if action.first == 0:
                self._described, self._planned = self.parts.describe(action.precision), self.parts.plan()
                self._held_bytes = sum(map(bundles.nbytes, self._described.as_held()))
            batch = self._planned[action.first : action.first + len(io_ranks)]
            arrival = self.parts.read(batch)
        except FarflungError as error:
            self._report(job, e.SaveFailed(of_optimizer=True, error=error, stored=False))
            return
        names = {
            rank: f"{self._prefix(action.serial)}part-{action.first + n:06d}"
            for n, rank in enumerate(io_ranks[: len(batch)])
        }
        self._stored.update(names.values() if self._ranks.leads else ())
        self._jobs.submit(job, partial(self._upload_part, job, names.get(self._ranks.rank), arrival))

    def _upload_part(self, job: int, key: str | None, arrival: Callable[[], list[Tensor]]) -> None:
        flats, sizes = arrival(), (len(self._planned), self._held_bytes)
        event: e.SaveEvent = e.PartsSaved((), *sizes)
        if not all(flat.isfinite().all() for flat in flats if flat.is_floating_point() and flat.itemsize > 1):
            event = e.SaveFailed(of_optimizer=True, error=None)
        elif key and self._ledger:
            try:
                payload = bundles.encode_part(flats, split=True)
                event = e.PartsSaved((self._ledger.put(key, payload),), *sizes)
                self._cache.keep_part(payload)
            except FarflungError as error:
                event = e.SaveFailed(of_optimizer=True, error=error)
        self._ranks.report(m.Report(job, event, self._ranks.size))

    def save_optimizer(self, job: int, action: a.SaveOptimizer) -> None:
        self._jobs.submit(job, partial(self._cache.keep_only_parts, action.refs))
        if self._ranks.leads:
            parts = tuple(Part(ref=ref, pieces=pieces) for ref, pieces in zip(action.refs, self._planned, strict=True))
            bundle = self._described.bundle.model_copy(update={"parts": parts})
            save = self._described.model_copy(update={"bundle": bundle, "generation": action.generation})
            self._replace(job, self._prefix(action.serial) + "optimizer", pack(save), e.OptimizerSaved)

    def _replace(self, job: int, key: str, record: bytes, saved: Callable[[int], e.SaveEvent]) -> None:
        """Write a record, and only then delete the older saves of its kind."""
        prefix, is_state = key.rpartition(".")[0], key.endswith(".state")
        older = {old for old in self._stored.copy() if old < prefix and old.endswith(".state") == is_state}
        self._stored.add(key)

        def write() -> None:
            assert self._ledger is not None
            try:
                self._ledger.put(key, record)
                self._ledger.delete(sorted(older))
            except FarflungError as error:
                self._last_state = None
                self._report(job, e.SaveFailed(of_optimizer=not is_state, error=error))
            else:
                self._stored.difference_update(older)
                self._report(job, saved(len(record)))

        self._jobs.submit(job, write)
