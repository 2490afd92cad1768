"""`bertline worker-pool`: a pool of Beam workers, to run beside each of Flink's task managers.

Beam's own program starts a process for each job, and each would spend ten seconds on imports.
"""

import argparse
import sys

from commands.cli import main as cli
from common.console import Console
from pipeline.beam.settings import listen_on_loopback_only


def main(arguments: argparse.Namespace, console: Console) -> int:
    # A pool ignores `--beam_plugin`, and Transform's graph needs these ops.
    import tensorflow_text  # noqa: F401
    from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer

    listen_on_loopback_only()
    address, server = BeamFnExternalWorkerPoolServicer.start(port=arguments.port)
    console.say(f"Beam's workers are waiting at {address}.")
    server.wait_for_termination()
    return 0


if __name__ == "__main__":
    cli.main(["worker-pool", *sys.argv[1:]])
