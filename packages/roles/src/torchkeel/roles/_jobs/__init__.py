"""Remember each job: its record, its state and its logs."""
