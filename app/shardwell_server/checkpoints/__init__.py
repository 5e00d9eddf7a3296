"""Saved models: their manifests and pieces, by name within a store."""
