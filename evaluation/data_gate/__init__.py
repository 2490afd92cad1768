"""The checks on new data that run before training: drift, changed labels and label leakage."""
