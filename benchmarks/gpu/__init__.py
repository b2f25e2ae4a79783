"""Everything that needs a GPU, within a deadline: `make gpu`."""
