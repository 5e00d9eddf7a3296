"""Trainers that work together: barriers, sums, messages and remote stages."""
