"""Runs the pipeline on this machine with TFX's LocalDagRunner. The arguments are those of `bertline run`."""

import sys

from bertline.launcher import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
