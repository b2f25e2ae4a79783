"""Where everything lies in a run's store. Numbers are padded so that keys sort by them."""

MANIFEST = "run"
GENESIS = "commits/genesis"
INITIAL = "initial/"
SAVES = "saves/"
PROBES = "probes/"
CHAINS = ("admin/", "claims/", "commits/")
SPARE = ".spare"
LEARNERS, SERVICES = "learners", "services"
"""The two folders of the bus, by who may write there."""
REDIS_ADDRESS = f"bus/{SERVICES}/redis"
PAYLOAD_KINDS = ("contributions", "updates", "snapshots")


def commit(fragment: int, version: int) -> str:
    return f"commits/{fragment:04d}/{version:012d}"


def admin_record(position: int) -> str:
    return f"admin/{position:012d}"


def claim(learner: str, incarnation: int) -> str:
    return f"claims/{learner}@{incarnation:08d}"


def lease_record(number: int) -> str:
    """Among the claims, which learners may create and nobody may change. No learner's name starts with "_"."""
    return f"claims/_leases/{number:012d}"


def ending(learner: str, incarnation: int) -> str:
    return f"claims/_endings/{learner}@{incarnation:08d}"


def spare(record: str) -> str:
    """Beside the record, so that the same rights cover it. No role may write beside the manifest."""
    return ("admin/" if record == MANIFEST else "") + record + SPARE


def payloads(kind: str, fragment: int) -> str:
    """The prefix of one fragment's payloads of a kind. Each key goes on with the version that it leads to."""
    return f"{kind}/{fragment:04d}/"


def version_of(key: str) -> int | None:
    """The version in a payload's key; None for a file that is not ours."""
    digits = key.rpartition("/")[2].partition(".")[0]
    return int(digits) if len(digits) == 12 and digits.isdecimal() else None


def contribution(fragment: int, base: int, learner: str, nonce: str) -> str:
    return f"{payloads('contributions', fragment)}{base + 1:012d}.{learner}.{nonce}"


def update(fragment: int, version: int, nonce: str) -> str:
    return f"{payloads('updates', fragment)}{version:012d}.{nonce}"


def snapshot(fragment: int, version: int, nonce: str, part: str) -> str:
    """`part` is "values" or "outer". Version 0 comes from a learner, so it lies where learners may write."""
    if version == 0:
        return initial(nonce, f"fragment-{fragment:04d}" + ".outer" * (part == "outer"))
    return f"{payloads('snapshots', fragment)}{version:012d}.{nonce}.{part}"


def pinned_saves(version: int, nonce: str) -> str:
    """The prefix of a checkpoint's copies. They lie among fragment 0's snapshots, and are cleaned up like those."""
    return f"{payloads('snapshots', 0)}{version:012d}.{nonce}.save-"


def initial(nonce: str, part: str) -> str:
    return f"{INITIAL}{nonce}/{part}"


def saves(learner: str) -> str:
    return f"{SAVES}{learner}@/"  # a name may end in a dot, which some file systems drop


def save(learner: str, incarnation: int, serial: int, run: str, part: str) -> str:
    return f"{saves(learner)}{incarnation:08d}-{serial:010d}-{run}.{part}"


def run_of_save(key: str) -> str | None:
    """None for a save that a format-1 process wrote."""
    fields = key.rpartition("/")[2].partition(".")[0].split("-")
    return fields[2] if len(fields) > 2 else None


def learner_of_save(key: str) -> str:
    return key.removeprefix(SAVES).partition("@")[0]


def on_bus(folder: str, name: str) -> str:
    return f"bus/{folder}/{name}"
