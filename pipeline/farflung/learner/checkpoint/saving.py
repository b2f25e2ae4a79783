"""Background saves of what a restart needs beyond the weights."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from farflung.learner.checkpoint.optimizer_parts import OptimizerParts
from farflung.learner.checkpoint.script_state import ScriptState
from farflung.learner.io.reporting import Tell, report_failures
from farflung.ledger import bundles
from farflung.ledger.ledger import Ledger
from farflung.protocol.learner import events as e
from farflung.protocol.learner.counters import Counters
from farflung.schema import keys
from farflung.schema.errors import FarflungError
from farflung.schema.layout import Piece
from farflung.schema.records import OptimizerSave, Part, PayloadRef, Save
from farflung.schema.settings import Settings
from farflung.schema.wire import pack
from farflung.transport.runtime import Jobs

MIN_GAP_S = 2.0
SMALL_BYTES = 1 << 20
MAX_PART_BYTES = 64 << 20
REMEMBERED_KEYS = 10_000

_Then = Callable[[Sequence[PayloadRef]], None]
"""What the script's thread does about uploads that have ended. It gets none if any has failed."""


@dataclass
class _OptimizerUpload:
    described: OptimizerSave
    prefix: str
    began_at: float
    waiting: deque[tuple[Piece, ...]]
    parts: list[Part] = field(default_factory=list)


class Saver:
    """The small `state` goes up once an interval. The optimizer goes up rarely, a part a carrier and step.

    Its parts are therefore of different steps, which moving averages tolerate, and no copy of the whole is held.
    Only the script's thread changes anything here. A job leaves its outcome in a queue.
    """

    def __init__(
        self,
        ledger: Ledger,
        state: ScriptState,
        parts: OptimizerParts,
        name: str,
        incarnation: int,
        data_seed: int,
        counters: Counters,
        settings: Callable[[], Settings],
        tell: Tell,
    ) -> None:
        self._ledger, self._counters, self._settings = ledger, counters, settings
        self._state, self._parts = state, parts
        self._name, self._incarnation, self._tell, self._now = name, incarnation, tell, ledger.runtime.now
        self.data_seed = data_seed
        self.stored: list[str] = []
        """This name's objects that may be in the store."""
        self.due_step: float = 0
        """When `advance` next has something to do, unless an upload ends first."""
        # Two threads, so that the last state need not wait for a part.
        self._jobs = Jobs(ledger.runtime, "save", 2, report_failures(tell, "save"))
        self._ended: deque[tuple[_Then, Sequence[PayloadRef]]] = deque()
        self._uploads = self._last_state_uploads = 0
        """Those whose outcome has not been taken up yet. The second are among the first."""
        self._part_bytes = min(MAX_PART_BYTES, max(SMALL_BYTES, 2 * parts.replica.largest_share))
        self._serial = 0
        self._saved_at = -math.inf
        self._optimizer: _OptimizerUpload | None = None
        self._optimizer_gap, self._optimizer_s = 2, 0.0
        self._last_state: Save | None = None
        """What has been sent on the way out, unless that failed."""
        self._last_optimizer_within_s: float | None = None
        """Set while a last save of the optimizer waits for an upload to end."""
        self._start()

    def resume(self, save: Save) -> None:
        self.data_seed = save.data_seed
        self._start()

    def _start(self) -> None:
        self._first_step = self._counters.steps
        self._optimizer_step = self.due_step = self._in_intervals(1)
        self._state_step: float = self._optimizer_step

    def _in_intervals(self, count: int) -> int:
        settings = self._settings()
        return self._counters.steps + settings.sync_every * max(1, min(count, settings.save_every))

    def busy(self) -> bool:
        """Takes up the uploads that have ended, and says whether any save is still unfinished."""
        while self._ended:
            then, refs = self._ended.popleft()
            self._uploads -= 1
            then(refs)
        return bool(self._uploads or self._optimizer or self._last_optimizer_within_s is not None)

    def advance(self) -> None:
        self.busy()
        try:
            if self._uploads == self._last_state_uploads:
                self._take_next()
        except FarflungError as error:
            self._optimizer, self._state_step = None, self._in_intervals(1)
            self._tell(e.SaveSkipped(str(error)))
        self.due_step = math.inf if self._uploads else 0 if self._optimizer else self._state_step

    def _take_next(self) -> None:
        if (within_s := self._last_optimizer_within_s) is not None:
            self._last_optimizer_within_s, self._optimizer, self._state_step = None, None, math.inf
            if self._optimizer_s < within_s / 2:
                self._begin_optimizer()
        if self._optimizer:
            self._save_part(self._optimizer)
        elif self._counters.steps < self._state_step:
            return
        elif not self._settings().save_every or self._now() < self._saved_at + MIN_GAP_S:
            self._state_step = self._in_intervals(1)
        else:
            self._replace(self._prefix() + "state", pack(self._take_state()))
            if self._counters.steps >= self._optimizer_step:
                self._begin_optimizer()

    def _worth_saving(self) -> bool:
        return self._settings().save_every > 0 and self._counters.steps > self._first_step

    def save_last_state(self) -> None:
        """Start uploading `state` now, whatever else is being saved, unless just that has been sent already."""

        def ended(refs: Sequence[PayloadRef]) -> None:
            self._last_state_uploads -= 1
            self._last_state = self._last_state if refs else None

        self.busy()
        try:
            if self._worth_saving() and (save := self._take_state()) != self._last_state:
                self._last_state, self._last_state_uploads = save, self._last_state_uploads + 1
                self._replace(self._prefix() + "state", pack(save), ended)
        except FarflungError as error:
            self._tell(e.SaveSkipped(str(error)))

    def save_last_optimizer(self, within_s: float) -> None:
        """It is saved only if the save before took less than half of this time."""
        self._last_optimizer_within_s = within_s if self._worth_saving() else None
        self.advance()

    def _prefix(self) -> str:
        self._serial += 1
        return keys.save(self._name, self._incarnation, self._serial, self._ledger.manifest.run, "")

    def _take_state(self) -> Save:
        counters, states = self._counters, tuple(self._state.pack())
        extra = self._state.extra_state()
        size = sum(map(len, (*states, *extra.values())))
        # A large state is saved less often, so that it stays a small share of the traffic.
        allowance = max(SMALL_BYTES, self._parts.replica.layout.parameters // 16)
        self._state_step, self._saved_at = self._in_intervals(-(-size // allowance)), self._now()
        return Save(
            steps=counters.steps, tokens=counters.tokens, data_seed=self.data_seed, states=states, extra_state=extra
        )

    def _begin_optimizer(self) -> None:
        self._optimizer_step = self._in_intervals(self._optimizer_gap)
        described = self._parts.describe(SMALL_BYTES if self._settings().save_precision == "bf16" else math.inf)
        if not described.slots:
            return
        if sum(map(bundles.nbytes, described.as_held())) <= SMALL_BYTES:
            self._optimizer_step = 0
        else:
            self._optimizer_gap = min(self._optimizer_gap * 4, 1 << 30)  # soon at first, so that early joiners find one
        waiting = deque(bundles.plan_parts(described.bundle.tensors, self._part_bytes))
        self._optimizer = _OptimizerUpload(described, self._prefix(), self._now(), waiting)

    def _save_part(self, upload: _OptimizerUpload) -> None:
        if not upload.waiting:
            self._optimizer, self._optimizer_s = None, self._now() - upload.began_at
            bundle = upload.described.bundle.model_copy(update={"parts": tuple(upload.parts)})
            self._replace(upload.prefix + "optimizer", pack(upload.described.model_copy(update={"bundle": bundle})))
            return
        carriers, parts = self._parts.replica.carriers, self._parts
        batch = [upload.waiting.popleft() for _ in carriers if upload.waiting]
        names = [f"{upload.prefix}part-{len(upload.parts) + number:06d}" for number in range(len(batch))]
        calls, flats = parts.calls, parts.calls.handles.new()
        parts.read([[(piece.tensor, piece.start, piece.stop) for piece in pieces] for pieces in batch], flats)

        def job() -> list[PayloadRef]:
            by_rank = calls.everywhere(parts.upload, names, flats)
            refs = [ref for rank in carriers if (ref := by_rank[rank])]
            return refs if len(refs) == len(batch) else []

        def ended(refs: Sequence[PayloadRef]) -> None:
            upload.parts += [Part(ref=ref, pieces=pieces) for ref, pieces in zip(refs, batch, strict=False)]
            if not refs and self._optimizer is upload:
                self._optimizer = None

        self._submit(names, job, ended)

    def _replace(self, key: str, record: bytes, then: _Then = lambda _: None) -> None:
        """Write a record, and only then delete the older saves of its kind."""
        prefix, is_state = key.rpartition(".")[0], key.endswith(".state")
        older = {old for old in self.stored if old < prefix and old.endswith(".state") == is_state}

        def job() -> list[PayloadRef]:
            ref = self._ledger.put(key, record)
            self._ledger.delete(sorted(older))
            return [ref]

        def ended(refs: Sequence[PayloadRef]) -> None:
            self.stored = [kept for kept in self.stored if not refs or kept not in older][-REMEMBERED_KEYS:]
            then(refs)

        self._submit([key], job, ended)

    def _submit(self, written: Sequence[str], job: Callable[[], list[PayloadRef]], then: _Then) -> None:
        def run() -> None:
            refs: list[PayloadRef] = []
            try:
                refs = job()
            finally:
                self._ended.append((then, refs))
            self._tell(e.Saved(sum(ref.size for ref in refs)))

        self.stored += written
        self._uploads += 1
        self._jobs.submit(run)

    def stop(self) -> None:
        self._jobs.stop()
