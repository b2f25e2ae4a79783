"""Posting to a webhook when a warning appears or clears, and when the run ends.

The run's bucket keeps a chain of what has been announced. Whoever adds a link sends it, so neither a restart nor a
second replica repeats anything.
"""

import json
import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from html import escape
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from farflung.schema.errors import AccessError, CorruptError, FarflungError, UsageError
from farflung.schema.journal import Announced, announced_key
from farflung.transport.redaction import scrub
from farflung.transport.runtime import Outage
from farflung_services.status.models import Status
from farflung_services.status.observer import Observer
from farflung_services.status.view import build_status

log = logging.getLogger(__name__)

LOOK_EVERY_S = 2.0
TIMEOUT_S = 10.0
FINISHED, STORE = "finished", "store"


def _conditions(status: Status) -> dict[str, str]:
    """A warning's message changes with its figures, so it goes by its code, and by its learner if it has one."""
    if status.state == "finished":
        return {FINISHED: f"the run has finished, since {status.reason}, with {status.budget_tokens:,} tokens"}
    found: dict[str, str] = {}
    for alert in status.warnings:
        text = f"{'not committing' if alert.critical else 'warning'}: {alert.message}"
        found |= dict.fromkeys([f"{alert.code} ({name})" for name in alert.learners] or [alert.code], text)
    return found


def _news(before: dict[str, str], now: dict[str, str]) -> list[str]:
    appeared = dict.fromkeys(text for key, text in now.items() if key not in before)
    cleared = [] if FINISHED in now else [key for key in before if key not in now and key != FINISHED]
    return [*appeared, *([f"cleared: {', '.join(cleared)}"] if cleared else [])]


class Notifier:
    def __init__(self, observer: Observer, url: str) -> None:
        self._observer, self._ledger, self._url = observer, observer.ledger, url
        self._seen: dict[str, str] | None = None
        self._announced: dict[str, str] = {}
        self._links, self._store_failures = 0, 0
        self._unsent: deque[str] = deque(maxlen=100)
        self._outage = Outage(log, "the webhook", "Its messages are sent when it is back")

    def turn(self) -> float:
        try:
            self._announce(_conditions(build_status(self._observer.observe())))
        except FarflungError as error:
            self._store_failures += 1
            if self._store_failures == 2:
                self._unsent.append(f"not committing: {error}")
        else:
            if self._store_failures >= 2:
                self._unsent.append(f"cleared: {STORE}")
            self._store_failures = 0
        while self._unsent and self._post(self._unsent[0]):
            self._unsent.popleft()
        return LOOK_EVERY_S

    def _announce(self, now: dict[str, str]) -> None:
        """A change counts once two looks have shown it."""
        before, self._seen = self._seen, now
        if before is None and FINISHED not in now:
            return
        if not self._links or now.keys() != self._announced.keys():
            self._catch_up()
        lasting = {key: text for key, text in now.items() if key in (before or ()) or key in self._announced}
        fading = {key: text for key, text in self._announced.items() if key in (before or ())}
        standing = now if FINISHED in now else fading | lasting
        if standing.keys() == self._announced.keys():
            return
        with suppress(AccessError):  # a reader's credentials: this process alone remembers
            link = Announced(nonce=self._ledger.runtime.nonce(), conditions=standing)
            if not self._ledger.write_once(announced_key(self._ledger.manifest.run, self._links + 1), link):
                return
            self._links += 1
        self._unsent += _news(self._announced, standing)
        self._announced = standing

    def _catch_up(self) -> None:
        run = self._ledger.manifest.run
        links = self._ledger.chain_end(lambda number: announced_key(run, number), self._links)
        with suppress(CorruptError):
            if links > self._links and (link := self._ledger.read(announced_key(run, links), Announced)):
                self._announced = dict(link.conditions)
        self._links = links

    def _post(self, text: str) -> bool:
        """Slack takes <...> for a link or a mention. The URL is a secret, so no message shows it."""
        body = {"text": escape(scrub(f"Farflung, {self._ledger.store.url}: {text}"), quote=False)}
        try:
            urlopen(
                Request(self._url, json.dumps(body).encode(), {"Content-Type": "application/json"}), timeout=TIMEOUT_S
            ).close()
        except (OSError, HTTPException, ValueError) as error:
            self._outage.failed(
                f"the webhook failed ({error.code if isinstance(error, HTTPError) else type(error).__name__})"
            )
            return False
        self._outage.worked()
        return True


@contextmanager
def notifying(observer: Observer, url: str | None = None) -> Iterator[None]:
    """It looks once more at the end, since the services are often ended as soon as the run is."""
    url = (url or os.environ.get("FARFLUNG_NOTIFY", "")).strip()
    if not url:
        yield
        return
    if not url.lower().startswith(("http://", "https://")):
        raise UsageError("the webhook must be an http:// or https:// URL; check --notify and FARFLUNG_NOTIFY")
    notifier = Notifier(observer, url)
    worker = observer.ledger.runtime.spawn("notify", notifier.turn)
    try:
        yield
    finally:
        worker.stop(TIMEOUT_S)
        notifier.turn()
