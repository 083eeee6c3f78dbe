"""The `contract` decorator."""
