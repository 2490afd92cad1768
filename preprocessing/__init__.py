"""File readers, data splits, the in-graph tokenizer and batch packing. Nothing here imports TFX."""
