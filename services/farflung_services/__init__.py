"""The processes and commands around a run."""
