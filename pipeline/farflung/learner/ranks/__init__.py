"""How the ranks of one learner talk to each other."""
