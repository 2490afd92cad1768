"""The encoder, tasks, training and export. Nothing here imports TFX."""
