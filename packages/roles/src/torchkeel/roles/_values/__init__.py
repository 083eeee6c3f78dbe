"""What a value may be, how input becomes one, and how it survives TorchX's macros."""
