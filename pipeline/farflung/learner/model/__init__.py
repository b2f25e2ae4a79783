"""The script's model and optimizers, across its ranks and devices."""
