"""Small policy trees: the search for one, and its leaves as a policy and in words."""
