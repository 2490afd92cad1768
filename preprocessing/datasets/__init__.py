"""Turns parsed files into training, validation and test splits that do not leak."""
