"""Beam's settings, and bulk prediction on Beam."""
