"""A seeded simulation of whole runs: the real learners and synchronizers, on virtual time, among faults.

PYTHONPATH=tests python -m simulation FIRST_SEED COUNT
"""
