"""Watch the first optimizer steps: one module for each kind of evidence, then a verdict."""
