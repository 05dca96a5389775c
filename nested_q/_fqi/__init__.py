"""Fitted Q-iteration: one Bellman recursion for each draw, with no branch on the function class."""
