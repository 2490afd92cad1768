"""The command line: its options, and the entry point that runs one command."""
