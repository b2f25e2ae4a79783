"""A digest of the code that decides Farflung's results, so that the study notices when a result is stale."""

import functools
from pathlib import Path

from farflung.schema.wire import digest

ROOT = Path(__file__).resolve().parents[2]
DECIDING = (
    *(f"pipeline/farflung/{package}/**/*.py" for package in ("schema", "protocol", "numerics", "ledger", "learner")),
    "pipeline/farflung/numerics/*.c",
    "services/farflung_services/synchronizer/*.py",
    "services/farflung_services/simulator/harness/*.py",
    "benchmarks/quality/scenarios.py",
    "benchmarks/quality/world.py",
)


@functools.cache
def code_digest() -> str:
    paths = sorted(path for pattern in DECIDING for path in ROOT.glob(pattern))
    return digest(b"".join(path.read_bytes() for path in paths))[:8]
