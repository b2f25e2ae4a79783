"""One fragment in a learner: its replica of the published values, and the contributions made against them."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from farflung.core.layout import Fragment
from farflung.core.messages import Abandoned, Call, Notice
from farflung.core.records import Commit, Rejected
from farflung.learner.devices import Wait, no_wait
from farflung.numerics.changes import ChangeWriter, chunks, differs, new_scratch
from farflung.numerics.feedback import Feedback
from farflung.numerics.values import Shape, Values


@dataclass(eq=False)
class Contribution:
    base: int
    serial: int
    call: int
    steps: int
    tokens: int
    key: str = ""
    error: Feedback | None = None
    """What quantisation missed of it; becomes the lane's error feedback if a record lists it as merged."""
    posted: bool = False
    failed: bool = False
    merged: bool = False
    rejection: str | None = None

    @property
    def in_flight(self) -> bool:
        return not self.posted and not self.failed


class Lane:
    """`lock` guards the replica, and is never held over I/O. The training thread only ever tries it."""

    def __init__(
        self, fragment: Fragment, shape: Shape, start: Commit, dtypes: tuple[list[torch.dtype], list[torch.dtype]]
    ) -> None:
        self.index, self.shape = start.fragment, shape
        self.lock = threading.Lock()
        self.values: Values | None = None
        """None until it is loaded, and after an update has gone wrong."""
        self.commit = start
        """The version in `values`."""
        self.released: Wait = no_wait
        """Returns once no device is still reading `values`."""
        self.adopted = start
        """The version in the model."""
        self.steps_at = self.tokens_at = 0
        """The learner's counts when it adopted that."""
        self.call: Call | None = None
        self.abandoned: Abandoned | None = None
        self.sent: tuple[Contribution, ...] = ()
        """The last two on the adopted version, since a round may close on one while the next uploads."""
        self.notice: Notice | None = None
        self.error: Feedback | None = None
        spans = fragment.spans()
        self._rounded = [(span, dtype) for (_, span), dtype in zip(spans, dtypes[0], strict=True) if dtype.itemsize < 4]
        self._buffer_dtypes = dtypes[1]
        starts = [span.start for _, span in spans[1:]] + [shape.numel]
        gaps = [torch.arange(span.stop, start, device="cpu") for (_, span), start in zip(spans, starts, strict=True)]
        self._gaps = torch.cat(gaps)

    @property
    def latest(self) -> Contribution | None:
        sent = self.sent
        return sent[-1] if sent and not sent[-1].failed else None

    @property
    def uploading(self) -> bool:
        return any(contribution.in_flight for contribution in self.sent)

    @property
    def abandoned_call(self) -> int:
        """The last call on the adopted version that ended without a commit, or 0."""
        abandoned = self.abandoned
        return abandoned.call if abandoned and abandoned.base == self.adopted.version else 0

    @property
    def behind(self) -> bool:
        """Whether a newer version is waiting to be adopted."""
        return self.commit.version > self.adopted.version

    def hear(self, message: Call | Abandoned) -> bool:
        """False for one about a version that the model has left behind."""
        if message.base < self.adopted.version:
            return False
        if isinstance(message, Call):
            self.call = message
        else:
            self.note_rejections(message.rejected)
            self.abandoned = message
            if self.call and self.call.call == message.call:
                self.call = None
        return True

    def encode(self, contribution: Contribution, captured: Values, codec: str) -> bytes | None:
        """Code the change that led to `captured`, using that up. None if its base has been overtaken."""
        with self.lock:
            if self.values is None or self.commit.version != contribution.base:
                return None
            published, local, feedback = self.values.parameters, captured.parameters, self.error
            local.index_fill_(0, self._gaps, 0.0)
            for span, dtype in self._rounded:  # the model started from the published values as it could hold them
                for chunk in chunks(span.stop - span.start):
                    exact = published[span][chunk]
                    local[span][chunk].add_(exact - exact.to(dtype))
            error = None if codec == "fp32" else Feedback(len(local))
            buffers, scratch = self._changed(captured.buffers, self.values.buffers), new_scratch(len(local))
            writer = ChangeWriter(codec, len(local), buffers, scratch)
            for span in chunks(len(local)):
                change = torch.sub(published[span], local[span], out=local[span])
                if feedback:
                    feedback.add_to(span, change, scratch[: len(change)])
                writer.chunk(change)
                if error:
                    error.keep(span, change, scratch[: len(change)])
            contribution.error = error
        return writer.finish()

    def _changed(self, local: Sequence[Tensor], published: Sequence[Tensor]) -> dict[int, Tensor]:
        changed = {}
        for index, (new, old, dtype) in enumerate(zip(local, published, self._buffer_dtypes, strict=True)):
            if (moved := differs(new, old.to(dtype).to(old.dtype))).any():
                changed[index] = torch.where(moved, new, old)
        return changed

    def settle(self, commit: Commit) -> None:
        """Learn from a record what became of our contributions. The caller holds the lock."""
        self.note_rejections(commit.rejected)
        for contribution in self.sent:
            if contribution.base + 1 == commit.version:
                contribution.merged = any(entry.stored.key == contribution.key for entry in commit.merged)
                if contribution.merged:
                    self.error = contribution.error
                contribution.error = None

    def note_rejections(self, rejected: Sequence[Rejected]) -> None:
        reasons = {entry.key: entry.reason for entry in rejected}
        for contribution in self.sent:
            contribution.rejection = reasons.get(contribution.key, contribution.rejection)
