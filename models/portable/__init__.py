"""A version as an ONNX file or a Hugging Face folder."""
