"""Reads data files of any supported format into tables of strings, keeping each row's line number."""
