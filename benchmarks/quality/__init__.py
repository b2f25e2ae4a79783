"""Does Farflung train as good a model as data-parallel training? docs/quality.md holds the answers."""
