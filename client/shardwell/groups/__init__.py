"""Coordination between trainers: barriers, all-reduce, messages and remote stages."""
