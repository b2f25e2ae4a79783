"""Before a run starts: whether a site can take part (`doctor`), and what that will take (`plan`)."""
