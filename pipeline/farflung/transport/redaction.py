"""URLs as they may appear in messages and logs."""

import re


def redact(url: str) -> str:
    """A URL without its credentials and query. It goes by the last '@', since passwords often are not escaped."""
    scheme, separator, rest = url.partition("://")
    if not separator or not re.fullmatch(r"[\w+.-]+", scheme):
        scheme, separator, rest = "", "", url
    before, _, host = rest.rpartition("@")
    if re.search(r"[?&]\w*password=", before):
        return f"{scheme}{separator}(hidden)"  # that '@' may be inside a password in the query
    return scheme + separator + re.split(r"[?#]", host)[0]
