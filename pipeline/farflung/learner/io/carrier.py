"""A rank's own way to the store. Each fragment has one carrier, so the fragments use every node's link between them."""

import logging
import threading
from contextlib import nullcontext
from functools import partial

import numpy as np

from farflung.learner.model.replica import Replica
from farflung.learner.ranks.calls import Calls, collective
from farflung.learner.ranks.marshalling import Handle
from farflung.ledger import versions
from farflung.ledger.ledger import Ledger
from farflung.ledger.soundness import fetch_update
from farflung.numerics import dealing
from farflung.numerics.values import FragmentShape
from farflung.schema.errors import FarflungError
from farflung.schema.layout import BLOCK
from farflung.schema.records import Commit, PayloadRef

log = logging.getLogger(__name__)

STRETCH_BLOCKS = 1 << 12
"""A whole version goes to the other ranks 1 MiB at a time."""


class Carrier:
    ledger: Ledger
    """Only on the ranks in `Replica.carriers`."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._loading = threading.Lock()
        self.calls.attach(self)

    @property
    def calls(self) -> Calls:
        return self._replica.calls

    @collective
    def connect(self, url: str, run: str) -> None:
        """The leader has its ledger by now. A rank without the credentials, or the directory, only does not carry."""
        ranks = self._replica.ranks
        if not ranks.leads:
            try:
                if (ledger := Ledger.open(url)).manifest.run == run:
                    self.ledger = ledger
            except FarflungError as error:
                log.warning("rank %d leaves the transfers to the other ranks: %s", ranks.rank, error)
        self._replica.carriers = ranks.across_nodes(hasattr(self, "ledger"))

    def upload(self, index: int, key: str, payload: Handle) -> PayloadRef:
        share, shares = self._replica.shares[index], self.calls.everywhere(self._give, payload)
        whole = shares[0] if len(shares) == 1 else dealing.join(shares, share.owners, share.carrier, self._shape(index))
        del shares
        return self.ledger.put(key, whole)

    def _shape(self, index: int) -> FragmentShape:
        return self._replica.shapes[index]

    def _give(self, payload: Handle) -> bytes:
        return bytes(payload.local)

    def fetch(self, commit: Commit, update: Handle) -> int:
        """Give every rank its share of an update, and return the update's size."""
        whole, share = fetch_update(self.ledger, commit), self._replica.shares[commit.fragment]
        size, ranks = len(whole), self._replica.ranks.size
        shape = self._shape(commit.fragment)
        shares = [whole] if ranks == 1 else dealing.deal(whole, share.owners, ranks, share.carrier, shape)
        del whole
        for rank in reversed(range(ranks)):
            self.calls.on(rank, self._take, update, shares.pop())
        return size

    def _take(self, update: Handle, share: bytes) -> None:
        update.local = share

    def load(self, index: int, published: Handle) -> tuple[Commit, int]:
        """Give every rank its share of the newest version, which we hold whole meanwhile. Also returns its size."""
        share, ranks = self._replica.shares[index], self._replica.ranks.size
        with self._loading if ranks > 1 else nullcontext():
            read = partial(versions.values_at, self.ledger, shape=self._shape(index))
            head, whole = versions.newest(self.ledger, index, read)
            if ranks == 1:
                published.local = whole
            else:
                self.calls.everywhere(self._make_room, index, published)
                published.local.buffers, rows = whole.buffers, whole.parameters.view(-1, BLOCK).numpy()
                for rank in range(ranks):
                    blocks = np.flatnonzero(share.owners == rank)
                    for first in range(0, len(blocks), STRETCH_BLOCKS):
                        values = rows[blocks[first : first + STRETCH_BLOCKS]].tobytes()
                        self.calls.on(rank, self._fill, published, first * BLOCK, values)
            return head, sum(tensor.nbytes for tensor in whole.tensors())

    def _make_room(self, index: int, published: Handle) -> None:
        published.local = self._replica.shares[index].shape.empty()

    def _fill(self, published: Handle, start: int, values: bytes) -> None:
        flat = np.frombuffer(values, np.float32)
        published.local.parameters.numpy()[start : start + len(flat)] = flat
