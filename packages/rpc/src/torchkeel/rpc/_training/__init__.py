"""Distributed autograd, the distributed optimizer and remote modules."""
