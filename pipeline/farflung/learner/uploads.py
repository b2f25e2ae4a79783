"""From a captured fragment to a notice: encoding, uploading, and telling the heartbeat."""

from functools import partial

import torch

from farflung.core import keys
from farflung.core.messages import Notice
from farflung.core.records import Stored
from farflung.learner.devices import Wait
from farflung.learner.exchange import Exchange
from farflung.learner.lane import Contribution, Lane
from farflung.numerics.memory import zeros
from farflung.numerics.values import Values
from farflung.transport.runtime import Jobs

STAGES = 2
"""Captured fragments that may wait to be encoded. Their memory is reused, which spares the step its page faults."""
THREADS = 4
RETRY_S = 1.0


class Uploads:
    def __init__(self, exchange: Exchange, pinned: bool) -> None:
        self._exchange, self._pinned = exchange, pinned
        self._numel = max(lane.shape.numel for lane in exchange.lanes)
        self._free = [self._new_stage().zero_()]
        self._unmade = min(STAGES, len(exchange.lanes)) - 1
        self._encoder = Jobs(exchange.runtime, "encode", 1, exchange.failed)
        self._senders = Jobs(exchange.runtime, "upload", THREADS, exchange.failed)

    def _new_stage(self) -> torch.Tensor:
        return zeros(self._numel, pinned=self._pinned)

    def stage(self, lane: Lane) -> tuple[torch.Tensor, Values] | None:
        """Room to capture a fragment in, if there is any."""
        if not self._free and not self._unmade:
            return None
        if self._free:
            memory = self._free.pop()
        else:
            memory, self._unmade = self._new_stage(), self._unmade - 1
        buffers = [torch.empty(numel, dtype=dtype, device="cpu") for numel, dtype in lane.shape.buffers]
        return memory, Values(memory[: lane.shape.numel], buffers)

    def submit(self, lane: Lane, contribution: Contribution, stage: tuple[torch.Tensor, Values], copied: Wait) -> None:
        self._encoder.submit(partial(self._encode, lane, contribution, stage, copied))

    def _encode(self, lane: Lane, contribution: Contribution, stage: tuple[torch.Tensor, Values], copied: Wait) -> None:
        try:
            copied()
            payload = lane.encode(contribution, stage[1], self._exchange.control.settings.upload_codec)
        finally:
            self._free.append(stage[0])
            self._exchange.notify()
        self._senders.submit(partial(self._upload, lane, contribution, payload))

    def _upload(self, lane: Lane, contribution: Contribution, payload: bytes | None) -> None:
        exchange = self._exchange
        if lane.commit.version > contribution.base:
            self.post(lane, contribution)  # too late to be worth its bytes, but the synchronizer should know
            return
        try:
            if payload is not None:
                token = exchange.runtime.token()
                contribution.key = keys.contribution(lane.index, contribution.base, exchange.name, token)
                stored = exchange.ledger.put(contribution.key, payload)
                exchange.accounts.add(bytes_up=stored.size)
                self.post(lane, contribution, stored)
        finally:
            if not contribution.posted:  # it is captured afresh, since by then there is more work in it
                exchange.runtime.sleep(RETRY_S)
                contribution.failed, contribution.error = True, None
                exchange.notify()

    def post(self, lane: Lane, contribution: Contribution, stored: Stored | None = None) -> None:
        """Without a payload, the notice only says that this learner has answered."""
        payload = {"token": stored.key.rpartition(".")[2], "hash": stored.hash, "size": stored.size} if stored else {}
        counts = {name: getattr(contribution, name) for name in ("base", "serial", "call", "steps", "tokens")}
        if lane.notice is None or lane.notice.serial < contribution.serial:
            lane.notice = Notice.model_validate({"fragment": lane.index, **counts, **payload})
        contribution.posted = True
        self._exchange.beat()
        self._exchange.notify()

    def stop(self, wait_s: float) -> None:
        self._encoder.stop(wait_s)
        self._senders.stop()
