"""Glob patterns of tensor names, as `ignore=` and `also_sync=` take them."""

import fnmatch
import glob
import re
from collections.abc import Iterable

from farflung.schema.errors import UsageError


class Patterns:
    """The names that they match. `argument` is the one that they were given as."""

    def __init__(self, given: object, argument: str) -> None:
        listed = [] if given is None else [given] if isinstance(given, str) else given
        if not isinstance(listed, list | tuple | set | frozenset) or not all(isinstance(p, str) and p for p in listed):
            raise UsageError(f'{argument}= takes glob patterns of tensor names, such as ["teacher.*"], not {given!r}')
        self.patterns: tuple[str, ...] = tuple(sorted(set(listed)))
        self._match = re.compile("|".join(map(fnmatch.translate, self.patterns)) or "(?!)").match

    def __contains__(self, name: str) -> bool:
        return self._match(name) is not None


def as_argument(argument: str, names: Iterable[str]) -> str:
    """What to type to match just these tensors."""
    return f"{argument}={[glob.escape(name) for name in names]!r}"
