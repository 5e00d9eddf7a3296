"""Delivers a group's gradients to the tables, in sync, half-async, async or geo mode."""
