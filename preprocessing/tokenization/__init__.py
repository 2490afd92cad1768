"""A checkpoint's tokenizer as a TensorFlow graph."""
