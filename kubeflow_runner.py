"""Compiles, runs or schedules the pipeline for Kubeflow or Vertex, as `bertline kubeflow` does."""

import sys

from bertline.launcher import main

if __name__ == "__main__":
    main(["kubeflow", *sys.argv[1:]])
