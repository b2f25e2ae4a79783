"""What a store holds: the objects that are one run's, and the runs under a prefix."""

import re
from concurrent.futures import ThreadPoolExecutor

from farflung.schema import keys
from farflung.transport.store.interface import Entry, Store
from farflung.transport.urls import open_store

_ID, _NAME, _NUMBER = "[0-9a-f]{8,32}", r"[\w.-]+", r"\d{12}"
FOLDERS = {
    "admin": f"{_NUMBER}|probe|{keys.MANIFEST}",
    "bus": f"(learners|services)/{_NAME}",
    "claims": rf"(_endings/)?{_NAME}@\d{{8}}|_(leases|data)/{_NUMBER}",
    "commits": rf"genesis|probe|\d{{4}}/{_NUMBER}",
    "contributions": rf"\d{{4}}/{_NUMBER}\.{_NAME}",
    "initial": f"{_ID}/{_NAME}",
    "journal": f"{_ID}/[^/]+/{_NAME}",
    "probes": f"[^/]*{_ID}.*",
    "saves": f"{_NAME}@/{_NAME}",
    "snapshots": rf"\d{{4}}/{_NUMBER}\.{_NAME}",
    "updates": rf"probe|\d{{4}}/{_NUMBER}\.{_NAME}",
    ".staging": _ID,
}
"""A run's folders, and the keys that it writes in each. Its prefix may also hold people's files and other runs."""
_LISTERS = 16


def own_objects(store: Store) -> list[Entry]:
    """Without the manifest."""
    found = [entry for folder in FOLDERS for entry in store.entries(f"{folder}/")]
    nested = tuple(e.key.removesuffix(keys.MANIFEST) for e in found if e.key.endswith(f"/{keys.MANIFEST}"))
    return [entry for entry in found if _is_ours(entry.key) and not entry.key.startswith(nested)]


def _is_ours(key: str) -> bool:
    folder, _, rest = key.partition("/")
    return re.fullmatch(FOLDERS[folder], rest.removesuffix(keys.SPARE)) is not None


def find_runs(top: Store) -> list[str]:
    """The URLs of the stores at or below `top` that have an object named like a manifest. It lists no run's objects."""

    def look(url: str) -> tuple[bool, list[str]]:
        store = open_store(url, top.patience)
        found, names = store.exists(keys.MANIFEST), store.folders()
        # A name that no store's URL could hold leads to no run.
        names = [name for name in names if name and name == name.rstrip() and not re.search(r"[?:]", name)]
        return found, [f"{url.rstrip('/')}/{name}" for name in names if not (found and name in FOLDERS)]

    runs, level = [], [top.url]
    with ThreadPoolExecutor(_LISTERS) as pool:
        while level:
            seen = list(pool.map(look, level))
            runs += [url for url, (found, _) in zip(level, seen, strict=True) if found]
            level = [url for _, below in seen for url in below]
    return sorted(runs)
