"""Putting contributions in the store."""

from functools import partial

from farflung.learner.io.carrier import Carrier
from farflung.learner.io.reporting import Tell, awaited_jobs
from farflung.learner.model.replica import Replica
from farflung.protocol.learner import events as e
from farflung.protocol.learner.actions import Upload
from farflung.schema import keys
from farflung.schema.errors import FarflungError

THREADS = 4


class Uploads:
    def __init__(self, replica: Replica, carrier: Carrier, name: str, tell: Tell) -> None:
        self._replica, self._carrier, self._name, self._tell = replica, carrier, name, tell
        self._sending = awaited_jobs(carrier.ledger.runtime, "upload", THREADS, tell, "upload")

    def upload(self, action: Upload) -> None:
        self._sending.submit(partial(self._upload, action))

    def _upload(self, action: Upload) -> None:
        key = keys.contribution(action.fragment, action.base, self._name, self._carrier.ledger.runtime.nonce())
        rank = self._replica.shares[action.fragment].carrier
        try:
            ref = self._replica.calls.on(rank, self._carrier.upload, action.fragment, key, action.payload)
        except FarflungError as error:
            self._tell(e.UploadFailed(action.fragment, action.serial, error))
        else:
            self._tell(e.Uploaded(action.fragment, action.serial, ref))

    def stop(self) -> None:
        self._sending.stop()
