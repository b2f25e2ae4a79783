"""The process that runs rounds and commits versions."""
