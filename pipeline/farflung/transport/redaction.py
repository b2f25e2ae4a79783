"""Text as it may appear in messages, logs and the bucket: without secrets."""

import os
import re

SECRET_LOOKING = re.compile(r"(^|_)(SECRET|PASSWORD|TOKEN|API_KEY|ACCESS_KEY|CONNECTION_STRING)(_KEY|_ID)?$")
"""A variable's name."""
SECRETS = "FARFLUNG_SECRETS"
"""Lists further variables that hold one."""
SHORTEST_SECRET = 6
_IN_TEXT = re.compile(
    r"(?<=://)[^\s/@]*:[^\s]*(?=@)|(?<=Bearer )\S+|\b(hf_|sk-|gh[ps]_|xox[bp]-|AKIA|ASIA)[\w-]{16,}"
    r"|(?i:(?<=password=)|(?<=token=)|(?<=signature=)|(?<=sig=)|(?<=secret=))[^\s&'\"]+"
)
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")


def scrub(text: str) -> str:
    """A script's own words, as plain text. It hides this process's secrets, and what looks like one."""
    named = {*os.environ.get(SECRETS, "").split(), "FARFLUNG_NOTIFY"}
    values = [
        value
        for name, value in os.environ.items()
        if name in named or SECRET_LOOKING.search(name) or name.endswith("_KEY")
    ]
    values += re.findall(r"://[^/@]*?:(.*)@", os.environ.get("FARFLUNG_REDIS", ""))
    for secret in sorted({line.strip() for value in values for line in value.splitlines()}, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, "[secret]")
    return _IN_TEXT.sub("[secret]", _COLOURS.sub("", text)).encode(errors="replace").decode()


def redact(url: str) -> str:
    """A URL without its credentials and query. It goes by the last '@', since passwords often are not escaped."""
    scheme, separator, rest = url.partition("://")
    if not separator or not re.fullmatch(r"[\w+.-]+", scheme):
        scheme, separator, rest = "", "", url
    before, _, host = rest.rpartition("@")
    if re.search(r"[?&]\w*password=", before):
        return f"{scheme}{separator}(hidden)"  # that '@' may be inside a password in the query
    return scheme + separator + re.split(r"[?#]", host)[0]
