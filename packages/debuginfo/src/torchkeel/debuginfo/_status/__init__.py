"""Read records and judge the job. Nothing here imports torch."""
