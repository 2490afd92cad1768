"""Settings, the one DAG and the command line."""
