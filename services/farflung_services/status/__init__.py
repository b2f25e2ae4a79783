"""One view of a run, which the commands, the API and the metrics all show."""
