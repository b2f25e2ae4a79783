"""The only two things that a learner does to its model: send a fragment, and adopt one. Neither ever waits."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack

from farflung.core.weighing import merit
from farflung.learner.body import Body
from farflung.learner.exchange import Exchange
from farflung.learner.lane import Contribution, Lane
from farflung.learner.uploads import Uploads

log = logging.getLogger(__name__)


class Mover:
    """Each method says whether it could do its work now."""

    def __init__(self, body: Body, exchange: Exchange) -> None:
        self._body, self._exchange, self._accounts = body, exchange, exchange.accounts
        self.uploads = Uploads(exchange, body.ferry.pinned)
        self._serial = 0
        self._epoch = 0
        self.diverged = ""
        """Why the weights and the optimizer must be reset, if they must."""

    def steps(self, lane: Lane) -> int:
        return self._accounts.steps - lane.steps_at

    def send(self, lane: Lane, call: int) -> bool:
        control, steps, tokens = self._exchange.control, self.steps(lane), self._accounts.tokens - lane.tokens_at
        weighty = control.weight(self._exchange.name) > 0 and steps > 0 and merit(control.settings, steps, tokens) > 0
        stage = self.uploads.stage(lane) if weighty else None
        if steps == 0 or (weighty and stage is None):
            return False
        self._serial += 1
        contribution = Contribution(lane.adopted.version, self._serial, call, steps, tokens)
        lane.sent = (*[earlier for earlier in lane.sent if not earlier.failed][-1:], contribution)
        if stage is None:
            self.uploads.post(lane, contribution)
        else:
            self.uploads.submit(lane, contribution, stage, self._body.capture(lane.index, out=stage[1]))
        return True

    def adopt(self, lanes: Sequence[Lane], overwrite: bool = False) -> bool:
        """All of these lanes or none. Without `overwrite`, only within the epoch that the model is in."""
        with ExitStack() as held:
            for lane in lanes:
                if not lane.lock.acquire(blocking=False):
                    return False
                held.callback(lane.lock.release)
            epochs = {lane.commit.epoch for lane in lanes} | (set() if overwrite else {self._epoch})
            if len(epochs) > 1 or any(lane.values is None for lane in lanes):
                return False
            if not self.aligned() and not overwrite:  # asked first, as adopting forgets the rejections
                return False
            rolled_back, self._epoch = epochs != {self._epoch}, epochs.pop()
            for lane in lanes:
                keep = 0.0 if overwrite else self._exchange.control.settings.keep_local
                lane.released = self._body.adopt(lane.index, keep, values=lane.values)
                self._account(lane)
                lane.adopted, lane.sent = lane.commit, ()
                lane.steps_at, lane.tokens_at = self._accounts.steps, self._accounts.tokens
                if rolled_back or self.diverged:
                    lane.error = None
        return True

    def _account(self, lane: Lane) -> None:
        steps, tokens, share = self.steps(lane), self._accounts.tokens - lane.tokens_at, 1 / len(self._exchange.lanes)
        if merged := next((contribution for contribution in lane.sent if contribution.merged), None):
            self._accounts.add(merged_steps=merged.steps * share, merged_tokens=merged.tokens * share)
            steps, tokens = steps - merged.steps, tokens - merged.tokens
        elif lane.latest and not lane.latest.rejection and self._exchange.control.weight(self._exchange.name) > 0:
            self._accounts.add(late_tokens=lane.latest.tokens * share)
            steps, tokens = steps - lane.latest.steps, tokens - lane.latest.tokens
        self._accounts.add(overwritten_steps=steps * share, overwritten_tokens=tokens * share)

    def aligned(self) -> bool:
        """False after a rollback or a rejection, until `realign` has succeeded. Nothing is sent meanwhile."""
        lanes = self._exchange.lanes
        rejections = (contribution.rejection for lane in lanes for contribution in lane.sent)
        self.diverged = self.diverged or next(filter(None, rejections), "")
        return self._newest_epoch() == self._epoch and not self.diverged

    def _newest_epoch(self) -> int:
        return max(self._exchange.control.epoch, *(lane.commit.epoch for lane in self._exchange.lanes))

    def realign(self) -> bool:
        """Replace every fragment in one step, or those still diverged would spoil the others again."""
        lanes, epoch = self._exchange.lanes, self._newest_epoch()
        if any(lane.commit.epoch < epoch for lane in lanes) or not self.adopt(lanes, overwrite=True):
            return False
        if self.diverged:
            log.warning("this learner's work was rejected (%s); its weights and optimizer are reset", self.diverged)
            self._body.reset_optimizer()
            self._accounts.add(resets=1)
            self.diverged = ""
        else:
            log.warning("the run was rolled back, and this learner has followed")
        return True
