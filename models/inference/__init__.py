"""Loads and calls an exported SavedModel."""
