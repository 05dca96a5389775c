"""The Gaussian nested regression behind the linear, Gaussian process and neural classes.

Each component is a sum of terms: a state basis (the constant, or the features) times a part of the
action basis. Every term has its own prior scale in every component.
"""
