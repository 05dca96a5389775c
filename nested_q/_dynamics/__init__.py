"""Model-based fitting: a learned model of the transitions, and the synthetic rows that it adds."""
