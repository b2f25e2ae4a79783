"""The bus in the bucket. Each process keeps a mailbox there, with its recent messages and its posts.

Some stores take only one write a second to a key, so a mailbox goes round a few keys. A reader lists a folder to find
the mailboxes, and then asks for each one's next key.
"""

import itertools
import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from farflung.ledger.ledger import Ledger
from farflung.schema import keys
from farflung.schema.errors import CorruptError, FarflungError, NewerFormatError
from farflung.schema.messages import Mailbox
from farflung.schema.wire import pack, unpack
from farflung.transport.bus.interface import Bus, Cursors
from farflung.transport.store.interface import Entry, MissingError

SLOTS = 5
LIST_S = 2.0
KEPT_S, KEPT_BYTES = 3.0, 1 << 18
"""A message stays in its mailbox for a while, for readers that miss some writes."""
LARGEST_BYTES = 16 << 20
DELAY_S = 3.0
"""Taken off a post's age, so that the time on the way does not look like silence."""
ALIVE_S = 6.0
FORGOTTEN_S = 600.0

Post = tuple[str, str, bytes]
"""A board, a name and a message."""


@dataclass
class _Outbox:
    messages: deque[tuple[float, int, str, bytes]] = field(default_factory=lambda: deque(maxlen=1000))
    posts: dict[tuple[str, str], tuple[float, bytes]] = field(default_factory=dict)
    changes: int = 0
    stored_changes: int = 0
    serial: int = 0


@dataclass
class _Sender:
    """Another process, by our own clock."""

    listed: float
    """The store's time of its newest key, which is only compared with the next listing's."""
    written_at: float
    wanted: int
    mailbox: Mailbox | None = None
    delivered: int = -1


class BucketBus(Bus):
    """Only `flush` writes to the store. `collect` reads from it, and so does `board` if nobody collects."""

    def __init__(self, ledger: Ledger, folder_of: Callable[[str], str]) -> None:
        """A stream or a board is believed only in its own folder, which a bucket's policy can protect."""
        self._ledger, self._folder_of, self._now = ledger, folder_of, ledger.runtime.now
        self._name, self._numbers = "", itertools.count()
        self._outboxes: defaultdict[str, _Outbox] = defaultdict(_Outbox)
        self._senders: defaultdict[str, dict[str, _Sender]] = defaultdict(dict)
        self._listings: dict[str, tuple[float, list[Entry]]] = {}
        self._streams: set[str] = set()
        self._inbox: deque[tuple[str, bytes]] = deque(maxlen=10_000)
        self._arrived = ledger.runtime.event()
        self._write_error: FarflungError | None = None
        self._read_error: FarflungError | None = None
        self.stranded = True
        """Whether this process lacks Redis. One that has it needs only the mailboxes of those that do not."""

    # Writing.

    def _changed(self, outbox: _Outbox) -> None:
        outbox.changes += 1
        if self._write_error:
            raise self._write_error.with_traceback(None)

    def send(self, stream: str, message: bytes) -> None:
        outbox = self._outboxes[self._folder_of(stream)]
        outbox.messages.append((self._now(), next(self._numbers), stream, message))
        self._changed(outbox)

    def post(self, board: str, name: str, message: bytes) -> None:
        outbox = self._outboxes[self._folder_of(board)]
        outbox.posts[board, name] = (self._now(), message)
        self._changed(outbox)

    @property
    def unflushed(self) -> bool:
        return any(outbox.changes != outbox.stored_changes for outbox in list(self._outboxes.values()))

    def flush(self) -> None:
        self._name = self._name or self._ledger.runtime.nonce()
        for folder, outbox in list(self._outboxes.items()):
            changes = outbox.changes
            if changes == outbox.stored_changes:
                continue
            try:
                self._ledger.upload(self._key(folder, self._name, outbox.serial), pack(self._mailbox(outbox)))
            except FarflungError as error:
                self._write_error = error
                return
            self._write_error, outbox.stored_changes, outbox.serial = None, changes, outbox.serial + 1

    def _mailbox(self, outbox: _Outbox) -> Mailbox:
        now, size = self._now(), 0
        recent: list[tuple[int, str, bytes]] = []
        for at, number, stream, message in reversed(list(outbox.messages)):
            if recent and (now - at > KEPT_S or size > KEPT_BYTES):
                break
            recent.append((number, stream, message))
            size += len(message)
        posts = tuple((*place, max(0.0, now - at), message) for place, (at, message) in list(outbox.posts.items()))
        return Mailbox(serial=outbox.serial, stranded=self.stranded, messages=tuple(reversed(recent)), posts=posts)

    def _key(self, folder: str, sender: str, serial: int) -> str:
        return keys.on_bus(folder, f"{self._ledger.fence.namespace}.{sender}.{serial % SLOTS}")

    # Reading.

    def tail(self, *streams: str) -> Cursors:
        self._streams.update(streams)
        return dict.fromkeys(streams, b"")

    def collect(self) -> list[Post]:
        """Fetches what is new in the streams' folders. Returns the fresh posts of those that lack Redis."""
        try:
            posts = [post for folder in sorted(set(map(self._folder_of, self._streams))) for post in self._look(folder)]
        except FarflungError as error:
            self._read_error = error
            return []
        self._read_error = None
        return posts

    def _look(self, folder: str) -> list[Post]:
        if self._now() - self._listings.get(folder, (-math.inf,))[0] >= LIST_S:
            self._list(folder)
        posts: list[Post] = []
        for name, sender in list(self._senders[folder].items()):
            before = sender.mailbox
            if before is None or self._now() - sender.written_at < ALIVE_S:
                self._follow(folder, name, sender)
            if sender.mailbox and sender.mailbox is not before and self._now() - sender.written_at < ALIVE_S:
                posts += self._deliver(folder, sender, sender.mailbox, before)
        return posts

    def _list(self, folder: str) -> None:
        """The first sight of a mailbox has only the two clocks to go by, which its next write puts right."""
        entries, now = self._ledger.store.entries(keys.on_bus(folder, "")), self._now()
        ours = re.compile(rf".*/{re.escape(self._ledger.fence.namespace)}\.(\w+)\.(\d)")
        newest: dict[str, tuple[float, int]] = {}
        for entry in entries:
            if (found := ours.fullmatch(entry.key)) and found[1] != self._name:
                newest[found[1]] = max(newest.get(found[1], (-math.inf, 0)), (entry.modified, int(found[2])))
        known, senders = self._senders[folder], {}
        for name, (modified, slot) in newest.items():
            age_s = max(0.0, self._ledger.runtime.wall() - modified)
            sender = senders[name] = known.get(name) or _Sender(modified, now - age_s, slot)
            if sender.listed != modified:
                sender.listed, sender.written_at = modified, max(sender.written_at, now - LIST_S)
        self._senders[folder], self._listings[folder] = senders, (now, entries)

    def _follow(self, folder: str, name: str, sender: _Sender) -> None:
        is_first = sender.mailbox is None
        for _ in range(SLOTS):
            try:
                mailbox = unpack(self._ledger.store.get(self._key(folder, name, sender.wanted), LARGEST_BYTES), Mailbox)
            except (MissingError, CorruptError, NewerFormatError):
                return
            if mailbox.serial < sender.wanted:
                return
            sender.mailbox, sender.wanted = mailbox, mailbox.serial + 1
            if not is_first:
                sender.written_at = self._now()
                return

    def _deliver(self, folder: str, sender: _Sender, mailbox: Mailbox, before: Mailbox | None) -> list[Post]:
        delivered, sender.delivered = sender.delivered, max((one[0] for one in mailbox.messages), default=-1)
        if not (mailbox.stranded or self.stranded):
            return []
        for number, stream, message in mailbox.messages:
            if number > delivered and stream in self._streams and self._folder_of(stream) == folder:
                self._inbox.append((stream, message))
                self._arrived.set()
        old = {message for *_, message in before.posts} if before else set()
        fresh = [(board, name, message) for board, name, age_s, message in mailbox.posts if age_s < DELAY_S]
        return [
            post for post in fresh if mailbox.stranded and post[2] not in old and self._folder_of(post[0]) == folder
        ]

    def read(self, cursors: Cursors, wait_s: float) -> list[tuple[str, bytes]]:
        """What has been collected. There is one reader, so it needs no cursors."""
        self._arrived.clear()
        if wait_s and not self._inbox:
            self._arrived.wait(wait_s)
            if self._read_error:
                raise self._read_error.with_traceback(None)
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    def hears(self, folder: str | None = None, stranded: bool = False) -> bool:
        """Whether another process is writing there, or anywhere. With `stranded`, one that lacks Redis."""
        folders = [self._senders[folder]] if folder else list(self._senders.values())
        alive = (one for senders in folders for one in senders.values() if self._now() - one.written_at < ALIVE_S)
        return any(one.mailbox and (one.mailbox.stranded or not stranded) for one in alive)

    def board(self, board: str) -> dict[str, tuple[float, bytes]]:
        folder = self._folder_of(board)
        if folder not in self._listings or folder not in map(self._folder_of, self._streams):
            self._look(folder)
        now, own = self._now(), dict(self._outboxes[folder].posts)
        posts = [(now - at, name, message) for (where, name), (at, message) in own.items() if where == board]
        for sender in self._senders[folder].values():
            if sender.mailbox and (sender.mailbox.stranded or self.stranded):
                since_s = now - sender.written_at
                posts += [
                    (age_s + since_s, name, one) for where, name, age_s, one in sender.mailbox.posts if where == board
                ]
        return {name: (max(0.0, age_s - DELAY_S), message) for age_s, name, message in sorted(posts, reverse=True)}

    def unpost(self, board: str, names: Sequence[str]) -> None:
        """A post goes with its mailbox, once that has long been silent."""
        _, entries = self._listings.get(self._folder_of(board), (0.0, []))
        newest = max((entry.modified for entry in entries), default=0.0)
        self._ledger.delete(
            [one.key for one in entries if one.key[-1].isdigit() and one.modified < newest - FORGOTTEN_S]
        )

    def close(self) -> None:
        self._arrived.set()
