"""One module for each command. Each has a `main(arguments, console)` that returns the exit status."""
