"""Imports and exports a table in the file formats of other programs."""
