"""A synchronizer's part in the journal. Each notes its own events, and the owner of fragment 0 does the rest."""

from contextlib import suppress

from farflung.ledger.endings import read_ending
from farflung.ledger.journal.pages import Journal
from farflung.ledger.journal.writer import JournalWriter
from farflung.ledger.ledger import Ledger
from farflung.protocol.chronicle import Chronicle, News
from farflung.schema.errors import FarflungError
from farflung.schema.journal import Ending
from farflung_services.synchronizer.driver import Driver
from farflung_services.synchronizer.health import Health

EXPLAIN_AFTER_S = 2.5
"""A process that has been replaced, or the one that started it, needs a moment to record why it has stopped."""
KEPT_ENDINGS = 32


class Recorder:
    def __init__(self, ledger: Ledger, name: str, driver: Driver, health: Health) -> None:
        self._name, self._driver, self._health, self._runtime = name, driver, health, ledger.runtime
        self._writer, self._journal = JournalWriter(ledger, "synchronizer"), Journal(ledger)
        self._chronicle: Chronicle | None = None
        """Only while we own fragment 0."""
        self._began_at = self._troubled_at = self._runtime.now()
        self._held: set[int] = set()
        self._problem = ""
        self._position = 0
        self._ledger = ledger
        self._stops: list[tuple[float, float, News, int]] = []
        """Those whose cause may yet be recorded, each with our clock, the time and the run's tokens."""

    @property
    def endings(self) -> dict[str, Ending]:
        return self._writer.endings if self._chronicle else {}

    def turn(self) -> float:
        self._observe()
        self._explain_stops(EXPLAIN_AFTER_S)
        control = self._driver.control
        if self._writer.due or control.position != self._position:
            self.flush()
        return self._runtime.timing.poll_s

    def finish(self) -> None:
        self._observe()
        self._explain_stops(0.0)
        self.flush()

    def flush(self) -> None:
        self._position = self._driver.control.position
        if self._writer.try_to_flush() and self._chronicle:
            with suppress(FarflungError):  # the batches stay in the inbox, where readers find them too
                self._journal.bind()

    def _observe(self) -> None:
        heard, tokens = self._driver.heard()
        for rejected in self._driver.take_rejections():
            message = f"{rejected.learner} was rejected as {rejected.reason}"
            self._writer.event("rejected", message, rejected.learner, tokens)
        self._note_outage(tokens)
        self._note_takeover(tokens)
        if not (chronicle := self._chronicle):
            return
        settings = self._driver.control.settings
        settled = self._runtime.now() - max(self._began_at, self._troubled_at) > settings.learner_timeout_s
        for news in chronicle.news(heard, settings, settled):
            if news.cause:
                self._stops.append((self._runtime.now(), self._runtime.wall(), news, tokens))
            else:
                self._writer.event(news.kind, news.message, news.learner, tokens)
        self._keep_endings(self._writer.endings)
        self._writer.members = dict(chronicle.members)
        if not self._problem and not self._driver.control.sealed:  # or the heartbeats are old
            for source, name, value in chronicle.figures(heard, settings):
                self._writer.point(name, source, value, tokens)

    def _keep_endings(self, endings: dict[str, Ending]) -> None:
        members = self._chronicle.members if self._chronicle else {}
        absent = {name: incarnation for name, (incarnation, state) in members.items() if state in ("left", "lost")}
        kept = [(name, ending) for name, ending in endings.items() if absent.get(name) == ending.incarnation]
        self._writer.endings = dict(sorted(kept, key=lambda entry: entry[1].time)[-KEPT_ENDINGS:])

    def _explain_stops(self, after_s: float) -> None:
        while self._stops and self._runtime.now() - self._stops[0][0] >= after_s:
            _, time, news, tokens = self._stops.pop(0)
            assert news.learner and news.cause
            name, what = news.learner, news.message.removeprefix(f"{news.learner} ")
            ending = Ending(incarnation=news.incarnation, time=time, cause=news.cause, what=what)
            with suppress(FarflungError):
                ending = read_ending(self._ledger, name, news.incarnation) or ending
            more = {"time": time, "cause": ending.cause, "detail": ending.detail}
            self._writer.event(news.kind, f"{name} {ending.what}", name, tokens, **more)
            self._keep_endings(self._writer.endings | {name: ending.model_copy(update={"time": time, "detail": ""})})

    def _note_outage(self, tokens: int) -> None:
        problem, now = self._health.problem, self._runtime.now()
        if problem and not self._problem:
            self._writer.event("outage", f"synchronizer {self._name}: {problem}", tokens=tokens)
            self._troubled_at = now
        elif self._problem and not problem:
            message = f"synchronizer {self._name} works again, after {now - self._troubled_at:,.0f} s"
            self._writer.event("recovered", message, tokens=tokens)
            self._troubled_at = now
        self._problem = problem

    def _note_takeover(self, tokens: int) -> None:
        heads = {owned.index: owned.taken_at for owned in self._driver.owned_fragments()}
        if inherited := sorted(index for index in heads.keys() - self._held if heads[index].version):
            waited_s = max(0.0, self._runtime.wall() - max(heads[index].time for index in inherited))
            what = f"fragment {inherited[0]}" if len(inherited) == 1 else f"{len(inherited)} fragments"
            message = f"synchronizer {self._name} took over {what}, about {waited_s:,.0f} s after the last commit"
            self._writer.event("takeover", message, tokens=tokens)
        self._held = set(heads)
        if 0 not in heads:
            self._chronicle = self._writer.members = None
        elif self._chronicle is None:
            with suppress(FarflungError):
                self._journal.bind()
                last = self._journal.last_page(self._journal.length())
                self._chronicle, self._writer.endings = Chronicle(last.members), last.endings
