"""From layers to edits, and from edits to new roles."""
