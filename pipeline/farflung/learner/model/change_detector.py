"""When one rank looks at its model for changes since `join`, and what it says about them."""

import math
from collections import deque
from collections.abc import Mapping

from farflung.learner.model.frozen import Comparisons, FrozenChecksums
from farflung.learner.model.optimizers import Optimizers
from farflung.learner.model.outline import Extent
from farflung.learner.model.patterns import as_argument, ignore_argument
from farflung.learner.model.sharding.local_shard import LocalShard
from farflung.learner.model.structure import OPTIMIZED, UNFROZEN, Structure
from farflung.learner.model.tensors import ModelTensors

TURN_BYTES = 4 << 20
"""A step that reads frozen tensors reads at least this much, so a small base leaves most steps idle."""
LAG_STEPS = 3
"""What it may take for a checksum to come back from its device, and for the other ranks to hear of it."""
NAMED = 4
WRITTEN = "is frozen, and was written to"


class ChangeDetector:
    """A sweep looks at the structure once, and then at every frozen byte, a share a step. Each interval holds one."""

    def __init__(self, model: ModelTensors, optimizers: Optimizers) -> None:
        self._model, self._structure = model, Structure(model, optimizers)
        frozen = (spec.name for spec in model.specs if spec.role == "frozen")
        self._checksums = {name: FrozenChecksums(model.places[name].tensor()) for name in frozen}
        self._small = sum(checksums.total_bytes for checksums in self._checksums.values()) <= TURN_BYTES
        self._comparisons = Comparisons()
        self._unread: deque[tuple[str, int]] = deque()
        self._unread_bytes = 0
        self._began_step: float = -math.inf
        self._period = 1
        self.due_step: float = 0
        """When `advance` next has something to do."""
        self.error = ""
        """What has changed, and the remedy."""

    def set_interval(self, steps: int) -> None:
        self._period = max(1, steps - LAG_STEPS)
        self._schedule()

    def _schedule(self) -> None:
        self.due_step = 0 if self._unread or self._comparisons.pending else self._began_step + self._period

    def advance(self, step: int) -> None:
        """Do this step's share, and leave what it finds in `error`. With an unchanged model it waits for no device."""
        if not self._unread and step >= self._began_step + self._period:
            self._look("rest")
            self._began_step, self._unread_bytes = step, 0
            for name, checksums in self._checksums.items():
                self._unread.extend((name, chunk) for chunk in range(len(checksums.chunks)))
                self._unread_bytes += checksums.total_bytes
        if self._unread and not self.error:
            self._read(max(TURN_BYTES, self._unread_bytes / max(1, self._began_step + self._period - step)))
        self._note(dict.fromkeys(self._comparisons.different(), WRITTEN))
        self._schedule()

    def _read(self, share: float) -> None:
        self._model.reshard()
        while self._unread and share > 0:
            name, chunk = self._unread.popleft()
            checksums, tensor = self._checksums[name], self._model.places[name].find()
            if tensor is None or not checksums.fits(tensor):
                self._restart_sweep()
                self._look("all")
                return
            self._comparisons.start(
                name, LocalShard(tensor, real=True).read(*checksums.chunks[chunk]), checksums.sums[chunk]
            )
            share -= checksums.nbytes(chunk)
            self._unread_bytes -= checksums.nbytes(chunk)

    def _restart_sweep(self) -> None:
        self._unread.clear()
        self._began_step = -math.inf

    def check(self, thorough: bool) -> str:
        """Look now, and return `error`. A large base is read to its last byte only if `thorough`."""
        is_quick = self._small and all(checksums.on_host for checksums in self._checksums.values())
        self._look("all" if thorough else "part", thorough or is_quick)
        return self.error

    def _look(self, extent: Extent, thorough: bool = False) -> None:
        self._note(self._structure.changes(extent))
        if self.error:
            return
        written = {}
        for name, checksums in self._checksums.items():
            tensor, chunks = self._model.places[name].tensor(), checksums.chunks
            if (thorough or checksums.suspects(tensor)) and not checksums.matches(tensor):
                written[name] = WRITTEN
            if checksums.chunks is not chunks:  # it was cast, which cuts it into other chunks
                self._restart_sweep()
        self._note(written)

    def _note(self, changes: Mapping[str, str]) -> None:
        if not changes or self.error:
            return
        shown = list(changes)[:NAMED]
        what = "; ".join(f"tensor {name!r} {changes[name]}" for name in shown)
        remedy = ignore_argument(dict.fromkeys(other for name in shown for other in self._structure.names_of(name)))
        if more := len(changes) - len(shown):
            what, remedy = f"{what}; and {more} more", f"{remedy}, widened with * to match the rest,"
        start = "Make the change before join, in a new run"
        if set(changes.values()) <= {UNFROZEN, OPTIMIZED, WRITTEN}:
            widened = ", widened with * to match the rest" if more else ""
            start = f"Start a new run with {as_argument('also_sync', shown)}{widened}, or make the change before join"
        self.error = (
            f"the model has changed since join, and the run cannot follow: {what}. {start}; "
            f"or join with {remedy} to keep such tensors as this learner's own, which are never exchanged"
        )
