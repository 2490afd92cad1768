"""`bertline tune`: better settings, found on validation within a budget of time."""
