"""Whether this site can use the store. No object of a run is written, and what can be deleted afterwards is."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from urllib.parse import urlsplit

from farflung.ledger.ledger import Ledger
from farflung.schema import keys
from farflung.schema.errors import AccessError, CorruptError, FarflungError, NotFoundError
from farflung.transport.store.interface import QUICK, Store
from farflung.transport.urls import open_store
from farflung_services.preflight.findings import Finding, Role, failure, latency, tls

FIRST_BYTES = 256 << 10
ENOUGH_S = 2.0
_MARK = b"farflung doctor"
_POLICY = "give these credentials the policy in infra/aws/policies/{}.json, for this bucket and prefix"

# Fixed names that no reader looks for, so that a site that may not delete them leaves each only once.
_LEARNER_WRITES = (
    keys.on_bus(keys.LEARNERS, "doctor"),
    "contributions/doctor",
    "claims/doctor",
    keys.initial("doctor", "probe"),
    keys.SAVES + "doctor",
)
_SERVICE_WRITES = (
    keys.on_bus(keys.SERVICES, "doctor"),
    "commits/doctor",
    "admin/doctor",
    "updates/doctor",
    "snapshots/doctor",
    keys.PROBES + "doctor",
)
_SERVICE_DELETES = ("contributions", "updates", "snapshots", "initial", "saves", "probes")


def check_store(url: str | None, role: Role, most_bytes: int) -> Iterator[Finding]:
    try:
        open_store(url, QUICK).entries(keys.PROBES)  # unlike a HEAD, a list says why it is refused
        store = open_store(url)
    except FarflungError as error:
        yield failure("store reach", error)
        return
    yield Finding("store reach", "ok", store.url + (f" at {store.endpoint}" if store.endpoint else ""))
    if store.endpoint:
        endpoint = urlsplit(store.endpoint)
        yield tls("store TLS", endpoint.scheme == "https", endpoint.hostname or "", "use an https:// endpoint")
    scratch = f"{keys.SAVES if role == 'learner' else keys.PROBES}doctor-{secrets.token_hex(8)}"
    slow = "run synchronizers in the bucket's region" if role == "service" else "give `farflung plan` this --rtt-ms"
    checks: dict[str, Callable[[str], Finding]] = {
        "run": lambda name: _run(name, store),
        "store permissions": lambda name: _permissions(name, store, role),
        "create-only writes": lambda name: _create_only(name, store, scratch),
        "store versioning": lambda name: _versioning(name, store, role),
        "store latency": lambda name: latency(
            name, lambda: store.exists(keys.MANIFEST), 100 if role == "service" else 1000, slow
        ),
        "bandwidth": lambda name: _bandwidth(name, store, scratch, most_bytes),
    }
    for name, check in checks.items():
        try:
            yield check(name)
        except FarflungError as error:
            yield failure(name, error)


def _run(name: str, store: Store) -> Finding:
    try:
        return Finding(name, "ok", Ledger(store).manifest.run)
    except NotFoundError:
        return Finding(name, "warning", "there is none yet", "create it with `farflung init`, or check FARFLUNG_STORE")


def _allowed(action: Callable[..., object], *arguments: object) -> bool:
    try:
        action(*arguments)
    except AccessError:
        return False
    return True


def _write(store: Store, key: str) -> None:
    """With the condition, which a bucket may demand of records. A store without it has a finding of its own."""
    try:
        store.create(key, _MARK)
    except NotImplementedError:
        store.put(key, _MARK)


def _permissions(name: str, store: Store, role: Role) -> Finding:
    writes, deletes = set(), set()
    for key in (*_LEARNER_WRITES, *_SERVICE_WRITES):
        folder = key.partition("/")[0]
        if _allowed(_write, store, key):
            writes.add(folder)
        if _allowed(store.delete, [key]):
            deletes.add(folder)
    needed = [key.partition("/")[0] for key in (_LEARNER_WRITES if role == "learner" else _SERVICE_WRITES)]
    lacking = [f"write {folder}/" for folder in needed if folder not in writes]
    lacking += [f"delete {f}/" for f in (("saves",) if role == "learner" else _SERVICE_DELETES) if f not in deletes]
    if lacking:
        remedy = _POLICY.format(role) if store.endpoint else "make the directory writable for this user"
        return Finding(name, "failed", f"a {role} must, and cannot, {', '.join(lacking)}", remedy)
    if role == "learner" and store.endpoint and "commits" in writes | deletes:
        detail = "enough for a learner, but they also allow changing commits"
        return Finding(name, "warning", detail, f"at a site that only trains, {_POLICY.format(role)}")
    return Finding(name, "ok", f"enough for a {role}")


def _create_only(name: str, store: Store, key: str) -> Finding:
    if store.honours_create_only(key):
        return Finding(name, "ok", "a second write to a key is refused")
    with suppress(NotFoundError):
        if Ledger(store).manifest.settings.single_synchronizer:
            return Finding(name, "warning", "not honoured, which this run accepts", "never start a second synchronizer")
    return Finding(
        name,
        "failed",
        "not honoured, so two synchronizers could fork a run",
        "for Google Cloud Storage use a gs:// URL; otherwise use another store, or create the run with "
        "--set single_synchronizer=true and never start a second one",
    )


def _versioning(name: str, store: Store, role: Role) -> Finding:
    try:
        kept = store.retention()
    except AccessError:
        if role == "learner":
            return Finding(name, "ok", "not checked, since a learner need not read the bucket's settings")
        needed = (
            "storage.buckets.get"
            if store.url.startswith("gs://")
            else "s3:GetBucketVersioning and s3:GetLifecycleConfiguration"
        )
        remedy = f"allow them {needed}, or check by hand that the bucket keeps no deleted objects"
        return Finding(name, "warning", "these credentials may not read the bucket's settings", remedy)
    if not kept:
        return Finding(name, "ok", "deleting frees the space")
    detail = f"deleted payloads are still billed: {'; '.join(setting.cause for setting in kept)}"
    return Finding(name, "warning", detail, "; ".join(setting.remedy for setting in kept))


def _bandwidth(name: str, store: Store, key: str, most_bytes: int) -> Finding:
    """Larger and larger objects, until one takes long enough to outlast TCP's slow start."""
    size = min(FIRST_BYTES, most_bytes)
    try:
        while True:
            data, began = os.urandom(size), time.perf_counter()
            store.put(key, data)
            sent = time.perf_counter()
            if store.get(key, size) != data:
                raise CorruptError("an object came back changed; look for a proxy that rewrites the traffic")
            up_s, down_s = sent - began, time.perf_counter() - sent
            if size >= most_bytes or max(up_s, down_s) > ENOUGH_S:
                break
            size = min(4 * size, most_bytes)
    finally:
        with suppress(FarflungError):
            store.delete([key])
    up, down = size * 8e-6 / up_s, size * 8e-6 / down_s
    detail = f"{up:,.1f} Mbit/s up and {down:,.1f} Mbit/s down, with {size / 1e6:.1f} MB"
    return Finding(name, "ok", detail, figures={"up_mbps": up, "down_mbps": down})
