"""The TFX graph, its settings and its report, and the orchestrators that run it."""
