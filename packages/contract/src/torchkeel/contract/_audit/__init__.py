"""The audit: one module for each thing that can hold a parameter."""
