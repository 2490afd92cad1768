"""Errors, logging, the console, storage paths and checksums, which every other package may use."""
