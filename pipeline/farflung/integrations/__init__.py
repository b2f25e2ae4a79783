"""Callbacks for trainers. Each module needs its own optional extra."""
