"""A learner's decisions: an event and a time go in, and actions come out."""

from collections.abc import Callable, Sequence

from farflung.protocol.learner import events as e
from farflung.protocol.learner.actions import Action, Hurry, Poll
from farflung.protocol.learner.heartbeats import Heartbeats
from farflung.protocol.learner.isotropy import Isotropy
from farflung.protocol.learner.leases import Leases
from farflung.protocol.learner.lifecycle import Lifecycle
from farflung.protocol.learner.patience import SnapshotPatience
from farflung.protocol.learner.polling import Polling
from farflung.protocol.learner.problems import Problems
from farflung.protocol.learner.progress import Progress
from farflung.protocol.learner.replica import ReplicaState
from farflung.protocol.learner.saves import Saves
from farflung.protocol.learner.states import ContributionState, Stage
from farflung.schema.control import ControlState
from farflung.schema.messages import (
    Abandoned,
    ActionRecorded,
    Announcement,
    Call,
    Committed,
    Seen,
    SynchronizerHeartbeat,
)
from farflung.schema.records import Commit

SILENT_S = 10.0


class LearnerProtocol:
    """`advance` is the one writer of everything here and below. Its caller lets one thread in at a time.

    `starts` holds version 0 of each fragment, and `post_s` is how often a heartbeat is also left on the board.
    """

    def __init__(
        self,
        name: str,
        incarnation: int,
        control: ControlState,
        starts: Sequence[Commit],
        now: float,
        new_handle: Callable[[], e.Handle] = object,
        parameters: int = 0,
        post_s: float = 1.0,
        isotropy: Isotropy | None = None,
    ) -> None:
        self._actions: list[Action] = []
        emit = self._actions.append
        self._patience = SnapshotPatience(parameters / len(starts), now)
        replica = ReplicaState(name, control, starts, new_handle, emit, isotropy or Isotropy(), self._patience)
        self.replica = replica
        self.problems = problems = Problems(emit)
        self.progress = progress = Progress(replica, incarnation)
        self.leases = leases = Leases(replica, progress, incarnation, emit)
        self._saves = Saves(replica, problems, emit, parameters)
        self._heartbeats = Heartbeats(replica, progress, leases, problems, emit, incarnation, now)
        self.lifecycle = Lifecycle(replica, progress, leases, self._saves, self._heartbeats, problems, emit)
        self.attention = True
        """Whether anything has happened that could matter to the model since the script last handed it to us."""
        self._post_s, self._polls, self._incarnation = post_s, 0, incarnation
        self._polling = Polling(len(starts))
        self._synchronizer_heard_at = now

    def wants_model(self, steps: int, tokens: float) -> bool:
        """Whether a step should send `BetweenSteps`. It only reads, and is all that most steps cost."""
        if self.lifecycle.stop_reason:
            return self.problems.fatal is not None
        due_step = min(self.lifecycle.pacing.due_step, self._saves.due_step)
        return self.attention or steps >= due_step or self.progress.enough_is_trained(steps, tokens)

    def advance(self, event: e.Event, now: float) -> list[Action]:
        self.replica.now = now
        self._take(event, now)
        self.replica.prepare()
        if isinstance(event, e.Applied):  # one whose adoption is being prepared can wait for that
            self.attention |= self.replica.fragments[event.fragment].carry is None
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def _take(self, event: e.Event, now: float) -> None:
        replica, lifecycle, problems = self.replica, self.lifecycle, self.problems
        match event:
            case e.HeartbeatDue(pace):
                self.attention |= replica.end_retry_waits(now)
                self._heartbeats.report(pace, lifecycle.holding, lifecycle.pacing.slots, self._post_s, now)
            case e.HeartbeatSent(heartbeat, posted):
                problems.back("Redis")
                self._heartbeats.sent(heartbeat, posted, now)
                self.attention |= heartbeat.state == "left"
            case e.Received(messages):
                self._receive(messages, now)
            case e.PollDue():
                stuck = any(one.published.refusals or one.published.values is None for one in replica.fragments)
                passing = lifecycle.holding and lifecycle.stage is not Stage.PAUSED
                known = replica.rollback.generation if replica.rollback else replica.generation
                unread = known < replica.control.generation
                if self._polling.begin(stuck or passing or unread or problems.failing, now):
                    self._actions.append(Poll(known))
            case e.Polled(control):
                self._poll(control, now)
            case e.RollbackRead():
                replica.rollback, self.attention = event, True
            case e.Described(about):
                self._heartbeats.about = about
            case e.BetweenSteps():
                before, self._heartbeats.seen_at = lifecycle.stage, now
                lifecycle.advance(event, now)
                # A stage that has just begun gets its first turn at once.
                self.attention = lifecycle.stage is not before and lifecycle.stage is Stage.READY
            case e.PhaseBegun(phase):
                self._heartbeats.announce("joining", phase)
            case e.Restored(steps, tokens):
                replica.restore(steps, tokens)
                self._saves.start()
                self.progress.renew()
            case e.RanksLost():
                replica.start_afresh()
                self._saves.abandon_uploads()
            case e.Adopted():
                replica.adopted(event)
            case e.Prepared():
                replica.prepared(event)
                self.attention = True
            case e.Failed(duty, error, retried):
                problems.failed(duty, error, now, retried=retried)
                self.attention |= duty not in ("heartbeat", "listen") or problems.fatal is not None
                if duty == "listen":  # we could not have heard one
                    self._synchronizer_heard_at = now
                self.leases.failing |= duty == "data"
            case _ if isinstance(event, e.Request):
                lifecycle.request(event, now)
            case _ if isinstance(event, e.UploadEvent):
                self._upload(event, now)
            case _ if isinstance(event, e.DownloadEvent):
                self._download(event, now)
            case _ if isinstance(event, e.SaveEvent):
                self._saves.take(event, now)
                self.attention |= lifecycle.holding or problems.fatal is not None
            case _ if isinstance(event, e.DataEvent):
                self.leases.take(event, now)
                if isinstance(event, e.LeasesRead):
                    problems.worked("data")
                    self.progress.renew()
                    self.attention |= lifecycle.holding

    def _receive(self, messages: Sequence[Announcement], now: float) -> None:
        replica = self.replica
        self.problems.worked("listen")
        for message in messages:
            match message:
                case SynchronizerHeartbeat():
                    self._synchronizer_heard_at = self._patience.synchronizer_heard_at = now
                    self.problems.back("a synchronizer")
                    self.lifecycle.stranded |= replica.name in message.stranded and self._heartbeats.state == "leaving"
                    self.attention |= self.lifecycle.stage is Stage.DRAINING
                    if message.forecast:
                        self.progress.hear(message.forecast)
                        self.leases.hear(message.forecast, now)
                    if message.seen:
                        self._hear_of_store(message.seen, now)
                case ActionRecorded() if message.position > replica.control.position:
                    self._hurry_poll()
                case Committed() if message.fragment < len(replica.fragments):
                    replica.fragments[message.fragment].published.want(message.version, now, message.record)
                case Call() | Abandoned() if message.fragment < len(replica.fragments):
                    fragment = replica.fragments[message.fragment]
                    fragment.published.want(message.base, now)
                    self.attention |= fragment.hear(message)
        if now - self._synchronizer_heard_at > SILENT_S and not replica.control.finished(len(replica.fragments)):
            self.problems.away("a synchronizer", "no synchronizer is running; start one with `farflung sync`")

    def _hurry_poll(self) -> None:
        self._polling.wanted = True
        self._actions.append(Hurry("poll", "the control state has moved on"))

    def _hear_of_store(self, seen: Seen, now: float) -> None:
        replica = self.replica
        self._polling.hear(seen, now)
        if seen.position > replica.control.position or seen.restarted.get(replica.name, 0) > self._incarnation:
            self._polling.wanted = True
        for index, version in seen.versions:
            if index < len(replica.fragments):
                replica.fragments[index].published.want(version, now)

    def _poll(self, control: ControlState, now: float) -> None:
        """The bus may lose anything, so the store is asked about each fragment in turn, and about all that wait."""
        replica = self.replica
        self.problems.worked("poll")
        self.problems.back("the store")
        if control.position > replica.control.position:
            replica.control, self.attention = control, True
        self._polls += 1
        for fragment in replica.fragments:
            copy, its_turn = fragment.published, fragment.index == self._polls % len(replica.fragments)
            if its_turn or fragment.awaits_commit or copy.values is None or copy.refusals:
                copy.ask_store(now)

    def _upload(self, event: e.UploadEvent, now: float) -> None:
        starved, fragment = not self.replica.has_buffer, self.replica.fragments[event.fragment]
        self.replica.take(event, now)
        # Every look at the model makes its ranks meet, and an answer that is simply on its way needs none.
        usual = fragment.latest and fragment.latest.call == fragment.open_call != 0 and fragment.latest.may_merge
        self.attention |= not usual or starved or self.lifecycle.holding
        if isinstance(event, e.Uploaded):
            self.problems.worked("upload")
        elif isinstance(event, e.UploadFailed):
            self.problems.failed("upload", event.error, now)

    def _download(self, event: e.DownloadEvent, now: float) -> None:
        index = event.commit.fragment if isinstance(event, e.Fetched | e.Loaded) else event.fragment
        fragment = self.replica.fragments[index]
        if verdict := fragment.published.take(event, now):
            self.replica.settle(fragment, verdict)
        self.attention |= self.lifecycle.holding or isinstance(event, e.Loaded | e.DownloadFailed)
        if isinstance(event, e.DownloadFailed):
            self.problems.failed("download", event.error, now, index)
            return
        self.problems.worked("download", index)
        if isinstance(event, e.Fetched | e.Loaded):
            self.replica.accounts.counts["bytes_down"] += event.size
        commit = fragment.published.commit
        if any(contribution.state is ContributionState.MERGED for contribution in fragment.sent):
            self.problems.refusal = None
        if commit.control > self.replica.control.position:
            self._hurry_poll()
