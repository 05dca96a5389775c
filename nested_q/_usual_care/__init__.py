"""What usual care does in a state: one model of its probabilities, and which actions the log supports."""
