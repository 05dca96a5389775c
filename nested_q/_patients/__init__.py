"""The third level of the hierarchy: what a patient's own past says, beyond the state."""
