"""Measurements. Run them from the checkout, as `python -m benchmarks.NAME`; docs/benchmarks.md lists them."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))  # they start the same servers as the tests
