"""A synchronizer's part in the journal. Each notes its own events, and the owner of fragment 0 does the rest."""

from contextlib import suppress

from farflung.ledger.journal.pages import Journal
from farflung.ledger.journal.writer import JournalWriter
from farflung.ledger.ledger import Ledger
from farflung.protocol.chronicle import Chronicle
from farflung.schema.errors import FarflungError
from farflung_services.synchronizer.driver import Driver
from farflung_services.synchronizer.health import Health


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

    def turn(self) -> float:
        self._observe()
        control = self._driver.control
        if self._writer.due or control.position != self._position:
            self.flush()
        return self._runtime.timing.poll_s

    def finish(self) -> None:
        self._observe()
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
            self._writer.event(*news, tokens=tokens)
        self._writer.members = dict(chronicle.members)
        if not self._problem and not self._driver.control.sealed:  # or the heartbeats are old
            for source, name, value in chronicle.figures(heard, settings):
                self._writer.point(name, source, value, tokens)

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
                self._chronicle = Chronicle(self._journal.last_page(self._journal.length()).members)
