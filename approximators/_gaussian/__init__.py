"""The Gaussian nested regression behind the linear, Gaussian process and neural classes."""
