"""What one rank does about each of the protocol's actions."""

from typing import assert_never

import torch

from farflung.learner.coding.choice import choose_coders
from farflung.learner.coding.host import HostCoder
from farflung.learner.coding.isotropic import Isotropic
from farflung.learner.disk_cache import DiskCache
from farflung.learner.exchange import Exchange
from farflung.learner.model.replica import Replica
from farflung.learner.ranks import messages as m
from farflung.learner.saves.saver import Saver
from farflung.ledger.ledger import Ledger
from farflung.protocol.learner import actions as a
from farflung.protocol.learner.replica import most_buffers
from farflung.schema.settings import Settings


class Rank:
    def __init__(
        self, replica: Replica, ledger: Ledger | None, cache: DiskCache, name: str, saver: Saver, settings: Settings
    ) -> None:
        self.replica, self.saver, self._ledger, self._name = replica, saver, ledger, name
        coders = replica.ranks.agree(lambda: choose_coders(replica, settings))
        # Pinning takes long. Other memory is left to the system until it is needed.
        buffers = most_buffers(len(replica.shares), settings.sync_every) if replica.staging.staged else 1
        self._exchange = Exchange(replica, ledger, cache, name, coders, buffers)
        replica.ranks.carry_out = self._carry_out

    def _carry_out(self, message: m.Order | m.Share) -> None:
        if isinstance(message, m.StateShare):
            self.saver.receive(message)
            return
        if not isinstance(message, m.Order):
            self._exchange.receive(message)
            return
        exchange, job, action = self._exchange, message.job, message.action
        with torch.no_grad():
            match action:
                case a.Capture():
                    exchange.capture(job, action)
                case a.Upload():
                    exchange.upload(job, action)
                case a.Download():
                    exchange.download(job, action)
                case a.Apply():
                    exchange.apply(job, action)
                case a.Prepare():
                    exchange.prepare(job, action)
                case a.Adopt():
                    exchange.adopt(job, action)
                case a.ResetOptimizer():
                    self.replica.optimizers.reset()
                case a.RestoreState():
                    self.saver.state.go_back(action.save, action.extra_state)
                case a.SaveState():
                    self.saver.save_state(job, action)
                case a.SaveParts():
                    self.saver.save_parts(job, action)
                case a.SaveOptimizer():
                    self.saver.save_optimizer(job, action)
                case _:
                    assert_never(action)

    def take_over(self) -> None:
        """The leader, which holds the whole model, makes every share its own once the ranks have disbanded."""
        self._exchange.stop(0.25)
        self.replica.io_ranks = [0]
        self.replica.map_shards()
        self.replica.use_layout(self.replica.layout)
        coders = HostCoder(self.replica), Isotropic(self.replica)  # it only sends its last work, as it is
        self._exchange = Exchange(self.replica, self._ledger, DiskCache(), self._name, coders, buffers=1)

    def stop(self, coding_s: float) -> None:
        self.saver.stop()
        self._exchange.stop(coding_s)
