"""Checkpoints in a store: their manifests, their files of rows ("pieces"), and release channels."""
