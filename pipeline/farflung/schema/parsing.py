"""From what people type, on a command line or in a file, to plain values."""

import io
import json
import re
import tomllib
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation
from typing import Any

from farflung.schema.errors import UsageError

_AMBIGUOUS = re.compile(r"\+?[1-9]\d{0,2}\.\d{3}")
"""A number such as 1.000, whose point separates thousands in much of the world."""


def plain_text(data: bytes, errors: str = "replace") -> str:
    """A text file with LF line ends and no byte-order mark, whether it was saved as UTF-8, UTF-16 or UTF-32."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def parse_toml(data: bytes, source: str) -> dict[str, Any]:
    text = plain_text(data).replace("\N{NO-BREAK SPACE}", " ")
    text = re.sub(r"(?i)=[ \t]*(true|false)\b", lambda flag: flag[0].lower(), text)
    try:
        return tomllib.loads(text, parse_float=float_unless_ambiguous)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f'{source} is not valid TOML: {error}; write lines such as merge = "mean"') from None


def float_unless_ambiguous(text: str) -> float | str:
    """The `parse_float` for TOML and JSON. 1.000 stays text, since only its setting can say whether it is in doubt."""
    return text if _AMBIGUOUS.fullmatch(text) else float(text)


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UsageError(f"{assignment!r} is not a setting; write KEY=VALUE, such as quorum=2")
        values[key.strip()] = value
    return values


def tidy(name: str, value: Any, whole: bool) -> Any:
    """One value as it was meant, whatever its spaces, quotes and letter case. `whole` says that it is a count."""
    if not isinstance(value, str):
        return value
    text = value.strip().strip("\"'").lower()
    if text in ("none", "null"):
        return None
    if whole:
        refuse_ambiguous(name, text)
    try:
        number = Decimal(text)  # so that 2e9 is a whole number
    except InvalidOperation:
        return text
    return int(number) if number.is_finite() and number.adjusted() < 30 and number == int(number) else text


def refuse_ambiguous(name: str, text: str) -> None:
    """Nobody needs three decimals for a whole number, so 1.000 may well mean a thousand."""
    if _AMBIGUOUS.fullmatch(text := text.strip()):
        units, _, decimals = text.partition(".")
        other = f", or {units} if you mean that" if decimals == "000" else ""
        raise UsageError(
            f"{name} = {text} is ambiguous, since the point may separate thousands; write {units}{decimals}{other}"
        )
