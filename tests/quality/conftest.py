import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))  # the study lives in benchmarks/, which is not installed
