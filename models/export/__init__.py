"""Writes a trained model as a SavedModel, an ONNX file or a Hugging Face folder."""
