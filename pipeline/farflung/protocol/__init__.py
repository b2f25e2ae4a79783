"""Pure decisions: events and a time go in, and actions come out. Nothing here does I/O or reads a clock."""
