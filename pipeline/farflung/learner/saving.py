"""Background saves of what a restart needs beyond the weights."""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from farflung.core import keys
from farflung.core.errors import FarflungError
from farflung.core.layout import Piece
from farflung.core.records import OptimizerSave, Part, Save
from farflung.core.wire import pack
from farflung.learner.body import Body
from farflung.learner.exchange import Exchange
from farflung.ledger import bundles
from farflung.transport.runtime import Jobs

log = logging.getLogger(__name__)

MIN_GAP_S = 2.0
SMALL_BYTES = 1 << 20
MAX_PART_BYTES = 64 << 20


class Saver:
    """The small `state` goes up once an interval. The optimizer goes up rarely, a part a step.

    Its parts are therefore of different steps, which moving averages tolerate, and no copy of the whole is held.
    """

    def __init__(self, body: Body, exchange: Exchange, data_seed: int) -> None:
        self._body, self._exchange, self._accounts, self._runtime = body, exchange, exchange.accounts, exchange.runtime
        self.data_seed = data_seed
        self._jobs = Jobs(exchange.runtime, "save", 1, self._failed)
        self._part_bytes = min(MAX_PART_BYTES, max(SMALL_BYTES, 2 * max(shape.numel for shape in body.shapes)))
        self._serial = 0
        self._busy = False
        self._saved_at = -math.inf
        self._optimizer_gap = 2
        self._optimizer_s = self._began_at = 0.0
        self._optimizer: OptimizerSave | None = None
        self._waiting: deque[tuple[Piece, ...]] = deque()
        self._parts: list[Part] = []
        self._prefix = ""
        self._warned = False
        self.stored: list[str] = []
        """This name's objects in the store."""
        self.schedule()

    def schedule(self) -> None:
        """Count from the present step."""
        self._saved_step = self._accounts.steps
        self._state_step: float = self._in_intervals(1)
        self._optimizer_step: float = self._in_intervals(1)

    def _in_intervals(self, count: int) -> int:
        settings = self._exchange.control.settings
        return self._accounts.steps + settings.sync_every * max(1, min(count, settings.save_every))

    @property
    def due_step(self) -> float:
        return math.inf if self._busy else 0 if self._optimizer else self._state_step

    def advance(self) -> None:
        steps = self._accounts.steps
        if self._busy or steps < self.due_step:
            return
        try:
            if self._optimizer:
                self._save_part(self._optimizer)
            elif not self._exchange.control.settings.save_every or self._runtime.now() < self._saved_at + MIN_GAP_S:
                self._state_step = self._in_intervals(1)
            else:
                self._save_state()
                if steps >= self._optimizer_step:
                    self._begin_optimizer()
        except FarflungError as error:
            self._optimizer, self._state_step = None, self._in_intervals(1)
            self._warn(error)

    def finishing(self, seconds: float) -> Callable[[], bool]:
        """A last save, with the optimizer if there should be time. The returned call drives it until it is done."""
        wanted = self._exchange.control.settings.save_every > 0 and self._accounts.steps > self._saved_step

        def done() -> bool:
            nonlocal wanted
            if wanted and not self._busy:
                wanted, self._optimizer, self._state_step, self._saved_at = False, None, 0, -math.inf
                self._optimizer_step = 0 if self._optimizer_s < seconds / 2 else math.inf
                self.advance()
            elif self._optimizer:
                self.advance()
            return not wanted and not self._busy and not self._optimizer

        return done

    def _key(self) -> str:
        self._serial += 1
        return keys.save(self._exchange.name, self._exchange.incarnation, self._serial, "")

    def _save_state(self) -> None:
        accounts, states = self._accounts, tuple(self._body.pack_states())
        save = Save(steps=accounts.steps, tokens=accounts.tokens, data_seed=self.data_seed, states=states)
        # A large state is saved less often, so that it stays a small share of the traffic.
        allowance = max(SMALL_BYTES, self._body.layout.parameters // 16)
        self._state_step = self._in_intervals(-(-sum(map(len, states)) // allowance))
        self._saved_at, self._saved_step = self._runtime.now(), accounts.steps
        self._submit(partial(self._replace, self._key() + "state", pack(save)))

    def _begin_optimizer(self) -> None:
        self._optimizer_step = self._in_intervals(self._optimizer_gap)
        described = self._body.describe_optimizer()
        if not described.slots:
            return
        if sum(map(bundles.nbytes, described.bundle.tensors)) <= SMALL_BYTES:
            self._optimizer_step = 0
        else:
            self._optimizer_gap = min(self._optimizer_gap * 4, 1 << 30)  # soon at first, so that early joiners find one
        self._waiting = deque(bundles.plan_parts(described.bundle.tensors, self._part_bytes))
        self._optimizer, self._parts, self._prefix, self._began_at = described, [], self._key(), self._runtime.now()

    def _save_part(self, described: OptimizerSave) -> None:
        if self._waiting:
            pieces = self._waiting.popleft()
            flats = self._body.read_optimizer([(piece.tensor, piece.start, piece.stop) for piece in pieces])
            self._submit(partial(self._upload_part, pieces, flats))
            return
        self._optimizer, self._optimizer_s = None, self._runtime.now() - self._began_at
        bundle = described.bundle.model_copy(update={"parts": tuple(self._parts)})
        record = pack(described.model_copy(update={"bundle": bundle}))
        self._submit(partial(self._replace, self._prefix + "optimizer", record))

    def _submit(self, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
            except BaseException:
                self._optimizer = None
                raise
            finally:
                self._busy = False
                self._exchange.notify()

        self._busy = True
        self._jobs.submit(run)

    def _upload_part(self, pieces: tuple[Piece, ...], flats: Sequence[Tensor]) -> None:
        if not all(flat.isfinite().all() for flat in flats if flat.is_floating_point() and flat.itemsize > 1):
            self._optimizer = None  # a diverged optimizer must not replace a sound save, or reach a newcomer
            return
        key = f"{self._prefix}part-{len(self._parts):06d}"
        self.stored.append(key)
        stored = self._exchange.ledger.put(key, bundles.encode_part(flats))
        self._accounts.add(bytes_saved=stored.size)
        self._parts.append(Part(stored=stored, pieces=pieces))

    def _replace(self, key: str, record: bytes) -> None:
        """Write a record, and only then delete the older saves of its kind."""
        store, prefix = self._exchange.ledger.store, key.rpartition(".")[0]
        self.stored.append(key)
        store.put(key, record)
        self._accounts.add(bytes_saved=len(record))
        older = {old for old in self.stored if old < prefix and old.endswith(".state") == key.endswith(".state")}
        store.delete(sorted(older))
        self.stored = [kept for kept in self.stored if kept not in older]

    def _failed(self, error: Exception) -> None:
        del self.stored[:-10_000]
        self._exchange.failed(error)

    def _warn(self, error: FarflungError) -> None:
        if not self._warned:
            self._warned = True
            log.warning("%s. Training goes on, but a restart will not find that", error)

    def stop(self) -> None:
        self._jobs.stop()
