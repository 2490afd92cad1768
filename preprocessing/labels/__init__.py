"""How each kind of label is found in a file, checked and stored."""
