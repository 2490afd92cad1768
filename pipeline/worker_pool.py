"""A pool of Beam workers, to run beside each of Flink's task managers.

python -m pipeline.worker_pool [PORT]

Beam's own program starts a process for each job, and each would spend ten seconds on imports.
"""

import sys

from pipeline.beam import listen_on_loopback_only

PORT = 50000

if __name__ == "__main__":
    # A pool ignores `--beam_plugin`, and Transform's graph needs these ops.
    import tensorflow_text  # noqa: F401
    from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer

    listen_on_loopback_only()
    _, server = BeamFnExternalWorkerPoolServicer.start(port=int(sys.argv[1]) if sys.argv[1:] else PORT)
    server.wait_for_termination()
