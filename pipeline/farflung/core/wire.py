"""The envelope around every record and message: a format version, a kind, a checksum and a msgpack body."""

import re
from typing import Annotated, Any, TypeVar

import msgpack
import xxhash
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from farflung.core.errors import CorruptError, NewerFormatError, UsageError

FORMAT = 1
MAX_RECORD_BYTES = 64 << 20

_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}"
Name = Annotated[str, Field(pattern=f"^{_NAME}$")]
Token = Annotated[str, Field(pattern="^[0-9a-f]{8,32}$")]
Count = Annotated[int, Field(ge=0, lt=1 << 62)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Text = Annotated[str, Field(max_length=1000)]


class Frozen(BaseModel):
    """Immutable data. Unknown fields are skipped, so that a later release may add some within one format."""

    model_config = ConfigDict(frozen=True)


T = TypeVar("T", bound=Frozen)


def check_name(name: str, what: str) -> str:
    """Names go into keys, URLs, labels and pages, so they are held to characters that are plain in all of them."""
    if not isinstance(name, str) or not re.fullmatch(_NAME, name):
        raise UsageError(
            f"{name!r} cannot be a {what}: use 1 to 63 letters, digits, '.', '_' or '-', "
            "starting with a letter or digit"
        )
    return name


def digest(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def check_format(version: object) -> None:
    if type(version) is not int or version < 1:
        raise CorruptError("it has no format version")
    if version > FORMAT:
        raise NewerFormatError(
            f"the run holds data in format {version}, and this release reads up to format {FORMAT}; upgrade Farflung"
        )


def unpack_map(data: bytes) -> dict[str, Any]:
    try:
        found = msgpack.unpackb(data, strict_map_key=False)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise CorruptError("it is not msgpack") from error
    if not isinstance(found, dict):
        raise CorruptError("it is not a msgpack map")
    return found


def pack(item: Frozen) -> bytes:
    body = msgpack.packb(item.model_dump())
    return bytes(msgpack.packb({"format": FORMAT, "kind": type(item).__name__, "hash": digest(body), "body": body}))


def unpack(data: bytes, *kinds: type[T]) -> T:
    """Read an envelope that must hold one of `kinds`."""
    envelope = unpack_map(data)
    check_format(envelope.get("format"))
    body = envelope.get("body")
    if not isinstance(body, bytes) or digest(body) != envelope.get("hash"):
        raise CorruptError("its checksum is wrong")
    for kind in kinds:
        if kind.__name__ == envelope.get("kind"):
            try:
                return kind.model_validate(unpack_map(body))
            except ValidationError as error:
                raise CorruptError(f"it is not a valid {kind.__name__}: {error.errors()[0]['msg']}") from error
    raise CorruptError(f"it is not a {' or '.join(kind.__name__ for kind in kinds)}")
