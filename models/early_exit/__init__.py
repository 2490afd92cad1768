"""Early exit: a linear head on a lower layer answers for a text when it is confident enough."""
