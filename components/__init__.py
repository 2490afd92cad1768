"""TFX components: artifacts in, plain calls, artifacts out."""
