"""What is failing in a learner: what to log, what to tell the status, and what ends the script."""

from typing import Literal

from farflung.protocol.learner.actions import Emit, Warn
from farflung.protocol.learner.events import Duty
from farflung.schema.errors import (
    ConflictError,
    FarflungError,
    NewerFormatError,
    ReplacedError,
    UnavailableError,
    UsageError,
)
from farflung.schema.messages import Fault

Service = Literal["the store", "Redis", "a synchronizer"]
_SERVICES: tuple[Service, ...] = ("the store", "Redis", "a synchronizer")
_LONGEST = 1000


class Problems:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self.fatal: FarflungError | None = None
        """An error that no retry can mend. The script's thread raises it."""
        self.refusal: FarflungError | None = None
        """The last error from a store that answers, such as a denied request. It stands until our work merges."""
        self._outages: dict[Service, str] = {}
        """Each is logged once when it begins, and once when it ends."""
        self._faults: dict[tuple[Duty, int], tuple[str, float]] = {}
        """By duty and fragment, from a failure until the next success, oldest first."""

    def __str__(self) -> str:
        """The likeliest reason why the learner is getting nowhere."""
        return next((self._outages[name] for name in _SERVICES if name in self._outages), str(self.refusal or ""))

    @property
    def in_touch(self) -> bool:
        return not self._outages

    @property
    def failing(self) -> bool:
        """Whether any exchange with the store or the bus is."""
        return bool(self._outages) or any(duty in ("upload", "download", "listen", "poll") for duty, _ in self._faults)

    def failed(self, duty: Duty, error: Exception, now: float, fragment: int = 0, retried: bool = True) -> None:
        if isinstance(error, ConflictError | NewerFormatError | ReplacedError) or (
            isinstance(error, UsageError) and not retried
        ):
            self.fatal = error
        elif not retried or not isinstance(error, FarflungError):
            self.fatal = FarflungError(f"the background exchange failed with {error!r}; restart this learner")
        elif duty == "heartbeat":
            self.away("Redis", str(error))
        else:
            self.note(duty, str(error), now, fragment)
            if duty == "listen":
                return  # if Redis is away, the heartbeat logs that
            if isinstance(error, UnavailableError):
                self.away("the store", str(error))
                return
            if not self.refusal:
                self._emit(Warn(f"{error}. Trying again"))
            self.refusal = error

    def note(self, duty: Duty, message: str, now: float, fragment: int = 0) -> bool:
        """For the status alone. Returns whether the duty was not failing already."""
        is_new = self._faults.pop((duty, fragment), None) is None
        self._faults[duty, fragment] = (message[:_LONGEST], now)
        return is_new

    def worked(self, duty: Duty, fragment: int = 0) -> None:
        self._faults.pop((duty, fragment), None)

    def away(self, service: Service, message: str) -> None:
        if service not in self._outages:
            self._emit(Warn(f"{message}. Training goes on, and merges when that is mended"))
        self._outages[service] = message

    def back(self, service: Service) -> None:
        if self._outages.pop(service, None):
            self._emit(Warn(f"{service} is back"))

    def faults(self, now: float) -> tuple[Fault, ...]:
        """The latest of each duty."""
        latest = {
            duty: Fault(duty=duty, message=text, age_s=now - at) for (duty, _), (text, at) in self._faults.items()
        }
        return tuple(latest.values())
