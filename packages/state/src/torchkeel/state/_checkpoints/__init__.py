"""Find loader states in files and trainers' checkpoints, and write new ones in their place."""
