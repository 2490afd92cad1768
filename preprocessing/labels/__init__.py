"""Label readers: how each task's labels are found in a file, validated and stored as strings."""
