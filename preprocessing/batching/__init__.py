"""Packs token sequences into batches without padding, and masks them for pretraining."""
