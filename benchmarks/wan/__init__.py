"""Learners in three regions, behind real limits on bandwidth and delay: `python -m benchmarks.wan`."""
