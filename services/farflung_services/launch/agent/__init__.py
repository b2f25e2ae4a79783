"""The process that a backend starts on each node of a job. It runs the job's programs, and keeps them running."""
