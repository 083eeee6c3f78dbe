"""Read and edit the command that a role launches."""
