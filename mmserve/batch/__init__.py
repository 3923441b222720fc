"""Batch jobs: many rows to one server, and their answers to a file that a job can resume."""
