"""Fits the head on frozen features, and fine-tunes the encoder."""
