"""How a run's messages travel: on Redis while it answers, and otherwise through the bucket."""
