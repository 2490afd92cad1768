"""Measurements. None of this is installed or run by the tests."""
