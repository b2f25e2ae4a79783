"""From one file to a fleet of jobs, on the schedulers that people already have."""
