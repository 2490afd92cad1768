"""The only name that Bertline installs. It starts the pipeline in an environment that has TFX."""
