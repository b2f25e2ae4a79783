"""SIGTERM, in a learner and in the workers of its data loaders."""
