"""Fragments on their way out of the model and into it, as the leader has every rank's coder do that."""

from functools import partial

from farflung.learner.io.coder import Coder, Plan
from farflung.learner.io.reporting import Tell, awaited_jobs
from farflung.protocol.learner import events as e
from farflung.protocol.learner.actions import Adopt, Capture, Prepare
from farflung.transport.runtime import Runtime


def _plan(action: Prepare) -> Plan:
    return action.published, action.drift, action.sent, action.keep, action.buffer


class Copying:
    def __init__(self, runtime: Runtime, coder: Coder, tell: Tell) -> None:
        self._coder, self._calls, self._tell = coder, coder.calls, tell
        self._jobs = awaited_jobs(runtime, "encode", 1, tell, "upload")

    def capture(self, action: Capture) -> None:
        """On the script's thread."""
        self._coder.capture(action.fragment, action.buffer)
        self._jobs.submit(partial(self._encode, action))

    def _encode(self, action: Capture) -> None:
        out = [self._calls.handles.new(), self._calls.handles.new()]
        given = (action.fragment, action.buffer, action.published, action.feedback, action.codec)
        self._calls.everywhere(self._coder.encode, *given, out)
        self._tell(e.Encoded(action.fragment, action.serial, *out))

    def prepare(self, action: Prepare) -> None:
        self._jobs.submit(partial(self._prepare, action))

    def _prepare(self, action: Prepare) -> None:
        self._calls.everywhere(self._coder.prepare, action.fragment, _plan(action))
        self._tell(e.Prepared(action.fragment, action.buffer))

    def adopt(self, action: Adopt) -> None:
        """On the script's thread."""
        carry = action.carry
        plan = _plan(carry) if carry and action.target is None else None
        self._coder.adopt(action.fragment, action.published, action.keep, carry.buffer if carry else None, plan)
        self._tell(e.Adopted(action.fragment))

    def stop(self, wait_s: float) -> None:
        self._jobs.stop(wait_s)
