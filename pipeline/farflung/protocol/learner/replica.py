"""The model as the protocol sees it, and the only two things that are done to it: send a fragment, and adopt one."""

import math
from collections.abc import Callable, Sequence

from farflung.protocol.learner import events as e
from farflung.protocol.learner.accounts import Accounts
from farflung.protocol.learner.actions import (
    Adopt,
    Capture,
    Emit,
    Hurry,
    Prepare,
    ResetOptimizer,
    RestoreState,
    Upload,
    Warn,
)
from farflung.protocol.learner.examples import Examples
from farflung.protocol.learner.fragment import Carry, Contribution, FragmentState
from farflung.protocol.learner.isotropy import Isotropy, fine_codec
from farflung.protocol.learner.patience import SnapshotPatience
from farflung.protocol.learner.published import PublishedCopy
from farflung.protocol.learner.stagnation import Stagnation
from farflung.protocol.learner.states import ContributionState, CopyState, move
from farflung.protocol.staleness import MAX_AGE, age_weight, carry_share
from farflung.protocol.weighing import merit
from farflung.schema.control import ControlState
from farflung.schema.messages import Loss
from farflung.schema.records import Commit, PayloadRef
from farflung.schema.spans import Spans, difference

MOST_KEPT = 1 - 2**-10
"""Carrying works by mixing, and a mix that kept all of the model would take in nothing."""
SMOOTHING = 0.25
RETRY_S = 1.0
TRANSFERS = 4
"""Of one rank in each direction, at once."""


def most_buffers(fragments: int, interval: int) -> int:
    """How many fragments may be in host memory at once. A step sends P/H of them, and adopts as many."""
    return min(fragments, 2 * math.ceil(fragments / interval))


class ReplicaState:
    """Nothing here waits. Each method that returns a bool says whether it could do its work now."""

    def __init__(
        self,
        name: str,
        control: ControlState,
        starts: Sequence[Commit],
        new_handle: Callable[[], e.Handle],
        emit: Emit,
        isotropy: Isotropy,
        patience: SnapshotPatience,
    ) -> None:
        self.name, self._emit, self._new_handle = name, emit, new_handle
        self.control = control
        """Its position never falls."""
        self.fragments = [FragmentState(start, emit, new_handle, patience) for start in starts]
        self.steps = self.tokens = 0
        """The learner's counts when the script last handed it the model."""
        self.diverged = ""
        """Why the weights and the optimizer must be reset, if they must."""
        self.accounts = Accounts(self.fragments)
        self.examples, self.isotropy = Examples(), isotropy
        self.stagnation = Stagnation(name, range(len(starts)))
        self.flight_steps = 0.0
        """From answering a call to adopting a version that holds the answer, lately."""
        self.now = 0.0
        """Of the event in hand."""
        self.generation = 0
        """Every fragment in the model is of this generation."""
        self.rollback: e.RollbackRead | None = None
        """What goes with the weights of a newer generation, once it has been read."""
        self.adoptions = 0
        self._serial = 0
        self._buffers = [new_handle() for _ in starts]
        """Those that no contribution or carry holds. The last is used first, so another is made only if needed."""
        self._adopting = 0
        """Adoptions under way. The script's thread may reuse their buffers at once, but no other thread may."""

    @property
    def has_buffer(self) -> bool:
        in_use = len(self.fragments) - len(self._buffers)
        return in_use < most_buffers(len(self.fragments), self.control.settings.sync_every)

    def stalest_first(self) -> list[FragmentState]:
        """The order in which fragments get buffers, so that none can starve."""
        return sorted(self.fragments, key=lambda fragment: fragment.steps_at)

    def steps_in(self, fragment: FragmentState) -> int:
        """The steps that a pseudo-gradient of this fragment would hold."""
        return self.steps - fragment.steps_at

    def _has_merit(self, fragment: FragmentState) -> bool:
        steps, tokens = self.steps_in(fragment), self.tokens - fragment.tokens_at
        return steps > 0 and self.control.weight(self.name) > 0 and merit(self.control.settings, steps, tokens) > 0

    def owes(self, fragment: FragmentState) -> bool:
        """Whether the model has work that no contribution holds, or only one that cannot merge."""
        latest = fragment.latest
        if latest and latest.last_step == self.steps and latest.promising:
            return False
        return self._has_merit(fragment)

    def can_send(self, fragment: FragmentState) -> bool:
        return self.owes(fragment) and not fragment.pending and fragment.published.holds(fragment.adopted.version)

    def unmerged(self, fragment: FragmentState) -> bool:
        return self.owes(fragment) or any(one.in_flight or one.may_merge for one in fragment.sent)

    def restore(self, steps: int, tokens: int) -> None:
        """That work was an earlier process's, so it is not ours to send or to lose."""
        self.steps, self.tokens = steps, tokens
        self.accounts.counts["restored_tokens"] = tokens
        for fragment in self.fragments:
            fragment.steps_at, fragment.tokens_at, fragment.examples_after = steps, tokens, steps

    def start_afresh(self) -> None:
        """Only the model is left. If the run has not moved on, its work can be sent once the copies are back."""
        self._buffers, self._adopting = [self._new_handle() for _ in self.fragments], 0
        for fragment in self.fragments:
            fragment.published = PublishedCopy(fragment.adopted, self._emit, self._new_handle)
            fragment.in_flight, fragment.carry, fragment.feedback = {}, None, None
            fragment.sent = tuple(one for one in fragment.sent if not one.in_flight)
            for contribution in fragment.sent:
                contribution.payload = contribution.feedback = contribution.error = None
            fragment.published.ask_store(self.now)

    def flush(self, call_of: Callable[[FragmentState], int]) -> None:
        """Send all the work. A round may have closed on earlier work, and then the rest is first carried over."""
        for fragment in self.stalest_first():
            if fragment.behind:
                self.adopt(fragment)
            if self.can_send(fragment):
                self.send(fragment, call_of(fragment), "the learner has stopped training", last=True)
            self._serial += 1
            if fragment.offer_again(self._serial):
                self._emit(Hurry("heartbeat", "its last work has not merged"))

    def send(self, fragment: FragmentState, call: int, reason: str, last: bool = False) -> bool:
        steps, tokens, base = self.steps_in(fragment), self.tokens - fragment.tokens_at, fragment.adopted.version
        if steps == 0 or fragment.retry_at is not None or fragment.pending:
            return False
        settings, published = self.control.settings, fragment.published
        useful = self._has_merit(fragment) and published.holds(base)
        if (useful and not self.has_buffer) or published.state is CopyState.LOADING:
            return False
        self._serial += 1
        examples = self.examples.between(fragment.examples_after, self.steps)
        contribution = Contribution(base, self._serial, call, steps, tokens, examples, self.steps, sent_at=self.now)
        earlier = [other for other in fragment.sent if other.state is not ContributionState.FAILED]
        fragment.sent = (*earlier[-1:], contribution)
        if not useful:
            self._post(fragment, contribution, None)
            return True
        contribution.buffer = self._buffers.pop()
        contribution.feedback = fragment.feedback if settings.carries else None
        published.readers += 1
        fragment.in_flight[self._serial] = contribution
        contribution.payload, contribution.error = self._new_handle(), self._new_handle()
        contribution.isotropic = not last and self.isotropy.pays(settings, steps, tokens)
        final = not self._evens_out(fragment, contribution)
        codec = settings.upload_codec if final else fine_codec(settings)
        given = (published.values, fragment.feedback, codec, contribution.buffer, contribution.payload)
        self._emit(Capture(fragment.index, self._serial, *given, contribution.error, reason, final))
        return True

    def _evens_out(self, fragment: FragmentState, contribution: Contribution) -> bool:
        return contribution.isotropic and fragment.index in self.isotropy.with_matrices

    def take(self, event: e.UploadEvent, now: float) -> None:
        fragment = self.fragments[event.fragment]
        contribution = fragment.in_flight[event.serial]
        match event:
            case e.Encoded():
                self._buffers.append(contribution.buffer)
                if fragment.published.holds(contribution.base):
                    contribution.state = move(contribution.state, "encoded")
                    codec = self.control.settings.upload_codec if self._evens_out(fragment, contribution) else None
                    self._emit(Upload(fragment.index, event.serial, contribution.base, contribution.payload, codec))
                else:
                    contribution.payload = contribution.error = None
                    self._post(fragment, contribution, None)
                fragment.published.release()
            case e.Uploaded(ref=ref):
                self.accounts.counts["bytes_up"] += ref.size
                contribution.payload = contribution.payload if fragment.published.drift is not None else None
                contribution.upload_s = now - contribution.sent_at
                self._post(fragment, contribution, ref)
            case e.UploadFailed():
                contribution.state = move(contribution.state, "failed")
                fragment.retry_at = now + RETRY_S
        if not contribution.in_flight:
            del fragment.in_flight[event.serial]
        if contribution is fragment.pending and not contribution.promising:  # it would hold up all later work
            fragment.sent = ()
            self._lose(fragment, contribution, "late")

    def _lose(self, fragment: FragmentState, contribution: Contribution, cause: Loss) -> None:
        self.accounts.lost(cause, contribution.steps, contribution.tokens)
        self._lose_examples(fragment, contribution.examples, cause)

    def _lose_examples(self, fragment: FragmentState, examples: Spans, cause: Loss) -> None:
        """They may have merged unbeknown to us, in a version that we skipped."""
        self.examples.mishaps += self.control.settings.carries or cause not in ("late", "overwritten")
        self.examples.lose(difference(examples, fragment.published.commit.work.examples))

    def end_retry_waits(self, now: float) -> bool:
        """Whether any fragment may now be sent again."""
        due = [fragment for fragment in self.fragments if fragment.retry_at is not None and fragment.retry_at <= now]
        for fragment in due:
            fragment.retry_at = None
        return bool(due)

    def _post(self, fragment: FragmentState, contribution: Contribution, ref: PayloadRef | None) -> None:
        self._serial += 1
        fragment.post(contribution, ref, self._serial)
        self._emit(Hurry("heartbeat", "it carries a new notice"))

    def settle(self, fragment: FragmentState, commit: Commit) -> None:
        """The published copy has moved on, and `commit` says what became of our contributions."""
        published = fragment.published
        self.stagnation.see(commit)
        if (
            published.commit.generation != self.generation
            or published.commit.version - fragment.adopted.version > MAX_AGE + 1
        ):
            published.drift = None
        self._drop_carry(fragment)
        self._serial += 1
        if fragment.settle(commit, self._serial):
            self._emit(Hurry("heartbeat", "a late contribution is offered again"))

    def prepare(self) -> None:
        """Get the adoptions of new versions ready in the background, as far as there are buffers."""
        if self._adopting or not self.has_buffer:
            return
        waiting = [fragment for fragment in self.fragments if fragment.behind and not fragment.carry]
        for fragment in sorted(waiting, key=lambda fragment: fragment.steps_at):
            if not self.has_buffer:
                break
            fragment.carry = self._plan(fragment)
            if fragment.carry:
                fragment.published.readers += 1
                self._emit(fragment.carry.action)

    def prepared(self, event: e.Prepared) -> None:
        fragment = self.fragments[event.fragment]
        assert fragment.carry is not None
        fragment.carry.prepared = True
        if not fragment.behind or fragment.carry.version != fragment.published.commit.version:
            self._drop_carry(fragment)
        fragment.published.release()

    def _drop_carry(self, fragment: FragmentState) -> None:
        """One that is still being prepared keeps its buffer until `prepared`."""
        if fragment.carry and fragment.carry.prepared:
            self._buffers.append(fragment.carry.action.buffer)
            fragment.carry = None

    def _carries(self, fragment: FragmentState) -> bool:
        control = self.control
        return fragment.published.drift is not None and control.settings.carries and control.weight(self.name) > 0

    def _plan(self, fragment: FragmentState) -> Carry | None:
        """It takes a buffer."""
        published = fragment.published
        if not self._carries(fragment) or not published.readable or published.state is CopyState.FETCHED:
            return None
        own = [one for one in fragment.sent if one is not fragment.pending and one.payload is not None]
        anchor = next((one for one in own if one.state is ContributionState.MERGED), None)
        anchor = anchor or next((one for one in own if one is fragment.latest and one.may_merge), None)
        unsent = self.steps_in(fragment) - (anchor.steps if anchor else 0) + 1  # with the step under way
        missed = min(MAX_AGE, published.commit.version - fragment.adopted.version - (anchor is not None))
        weight = math.ceil(unsent * age_weight(missed)) / unsent  # whole steps, so a slow learner keeps its one
        momentum = published.commit.outer_step is None or published.commit.outer_step.outer_momentum > 0
        share = carry_share(self.control.settings, momentum) if anchor else 1
        keep = min(MOST_KEPT, weight * share)
        sent = (anchor.payload, anchor.feedback, anchor.error) if anchor else None
        assert published.drift is not None
        action = Prepare(fragment.index, published.values, published.drift, sent, keep, self._buffers.pop())
        return Carry(published.commit.version, anchor, weight, action)

    def adopted(self, event: e.Adopted) -> None:
        self._adopting -= 1
        self.fragments[event.fragment].published.release()

    def adopt(self, fragment: FragmentState) -> bool:
        """Take a fragment's newer version, within the generation that the model is in."""
        published = fragment.published
        # Alignment is asked first, since adopting forgets the rejections.
        if not published.readable or published.commit.generation != self.generation or not self.aligned():
            return False
        carry = fragment.carry
        if self._carries(fragment) and (carry is None or not carry.prepared):
            # A learner whose one step outlasts a round has more fragments to take than there are buffers.
            far_behind = published.commit.version > fragment.adopted.version + 1
            carry = self._plan(fragment) if far_behind and self.has_buffer and not carry else None
            if carry is None:
                return False
            self._buffers.append(carry.action.buffer)
        reason = f"version {published.commit.version} has come"
        self._adopt(fragment, carry if self._carries(fragment) else None, self.control.settings.keep_local, reason)
        return True

    def overwrite(self, reason: str) -> bool:
        """Replace every fragment in one step, or none."""
        generations = {fragment.published.commit.generation for fragment in self.fragments}
        if len(generations) > 1 or not all(fragment.published.readable for fragment in self.fragments):
            return False
        generation = generations.pop()
        rolled_back = generation != self.generation and self.adoptions > 0
        if rolled_back and not (self.rollback and self.rollback.generation == generation):
            return False
        self.generation = generation
        cause: Loss | None = "rolled back" if rolled_back else "rejected" if self.diverged else None
        for fragment in self.fragments:
            self._adopt(fragment, None, 0.0, reason, cause, routine=False)
            if rolled_back or self.diverged:
                fragment.feedback = None
        if rolled_back and self.rollback:
            self.examples.lose(self.examples.unmerged(self.steps))
            self._emit(ResetOptimizer("its state is of steps that were undone"))
            self._emit(RestoreState(self.rollback.save, self.rollback.extra_state))
            self._emit(Warn("the run was rolled back; this learner has followed, and its optimizer starts afresh"))
            self.rollback = None
        return True

    def _adopt(
        self,
        fragment: FragmentState,
        carry: Carry | None,
        keep: float,
        reason: str,
        cause: Loss | None = None,
        routine: bool = True,
    ) -> None:
        published = fragment.published
        steps, tokens, pending = self._account(fragment, carry, cause, routine)
        self.adoptions += 1
        fragment.adopted, fragment.sent = published.commit, (pending,) if pending else ()
        fragment.steps_at, fragment.tokens_at = self.steps - steps, self.tokens - tokens
        published.drift = () if self.control.settings.carries else None
        published.readers += 1
        self._adopting += 1
        if pending:
            pending.payload = pending.feedback = None
        if carry:
            self._emit(Adopt(fragment.index, published.values, carry.action.keep, reason, carry.action, carry.prepared))
        else:
            self._emit(Adopt(fragment.index, published.values, keep, reason))
        self._drop_carry(fragment)

    def _account(
        self, fragment: FragmentState, carry: Carry | None, cause: Loss | None, routine: bool
    ) -> tuple[int, int, Contribution | None]:
        """Share out the work since the last adoption. Returns what stays in the model, and what is still on its way."""
        steps, tokens, pending = self.steps_in(fragment), self.tokens - fragment.tokens_at, None
        merged = next((one for one in fragment.sent if one.state is ContributionState.MERGED), None)
        cause = cause or (None if self.control.weight(self.name) > 0 else "weightless")
        leaving = fragment.pending or (carry.anchor if carry else merged or fragment.latest)
        if leaving:
            if leaving is not fragment.pending:
                steps, tokens = steps - leaving.steps, tokens - leaving.tokens
                fragment.examples_after = leaving.last_step
            if leaving is merged:
                self.accounts.merged(leaving.steps, leaving.tokens)
            elif carry and leaving.may_merge:
                pending = leaving
            else:
                self._lose(fragment, leaving, cause or "late")
        if merged and merged.call and merged is not fragment.pending:
            self.flight_steps += (steps - self.flight_steps) * (SMOOTHING if self.flight_steps else 1.0)
        kept_steps = min(steps, math.ceil(round(steps * carry.weight, 6))) if carry else 0
        kept_tokens = tokens * kept_steps // steps if steps else 0
        missed = carry is not None or fragment.published.commit.version > fragment.adopted.version + 1
        self.accounts.lost(cause or ("late" if missed else "overwritten"), steps - kept_steps, tokens - kept_tokens)
        if not carry:
            self._overwrite_examples(fragment, cause or "overwritten", routine and merged is not None and not cause)
        return kept_steps, kept_tokens, pending

    def _overwrite_examples(self, fragment: FragmentState, cause: Loss, by_design: bool) -> None:
        """Without a carry, nearly every step is in flight for some fragment. It is lost only if it is so for all."""
        settings = self.control.settings
        overwritten = self.examples.between(fragment.examples_after, self.steps)
        if by_design and not settings.carries:
            if not settings.keep_local:
                self.examples.overwrite(overwritten, fragment.index, len(self.fragments))
        elif self.steps > fragment.examples_after:
            self._lose_examples(fragment, overwritten, cause)
            fragment.examples_after = self.steps

    def aligned(self) -> bool:
        """False after a rollback or a rejection, until `realign` has succeeded. Nothing is sent meanwhile."""
        rejections = (contribution.rejection for fragment in self.fragments for contribution in fragment.sent)
        self.diverged = self.diverged or next(filter(None, rejections), "")
        return self._newest_generation() == self.generation and not self.diverged

    def _newest_generation(self) -> int:
        return max(self.control.generation, *(fragment.published.commit.generation for fragment in self.fragments))

    def realign(self) -> bool:
        """Every fragment goes at once, or those still diverged would spoil the others again."""
        generation = self._newest_generation()
        if any(fragment.published.commit.generation < generation for fragment in self.fragments):
            return False
        if not self.overwrite(self.diverged or "the run was rolled back"):
            return False
        if self.diverged:
            self._emit(Warn(f"this learner's work was rejected ({self.diverged}); its weights and optimizer are reset"))
            self._emit(ResetOptimizer(self.diverged))
            self.accounts.counts["resets"] += 1
            self.diverged = ""
        return True
