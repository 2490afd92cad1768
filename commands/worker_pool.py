"""`bertline worker-pool`: a pool of Beam workers, to run beside each Flink task manager.

Beam's stock worker pool starts a new process for each job, which would spend ten seconds on imports.
"""

import argparse

from common.console import Console
from pipeline.beam.settings import listen_on_loopback_only


def main(arguments: argparse.Namespace, console: Console) -> int:
    # A worker pool ignores `--beam_plugin`, and Transform's graph needs the TF.text ops.
    import tensorflow_text  # noqa: F401
    from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer

    listen_on_loopback_only()
    address, server = BeamFnExternalWorkerPoolServicer.start(port=arguments.port)
    console.say(f"Beam's workers are waiting at {address}.")
    server.wait_for_termination()
    return 0
