"""Frozen records of loader states. Only this sub-package knows torchdata's key names."""
