"""`bertline tune`: searches for the settings with the lowest validation loss, within a time budget."""
