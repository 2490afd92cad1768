"""Checks new data before training, and a candidate model before it goes live. Nothing here imports TFX."""
