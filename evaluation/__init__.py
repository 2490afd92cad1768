"""The checks on a week's data and the rules of the gate. Nothing here imports TFX."""
