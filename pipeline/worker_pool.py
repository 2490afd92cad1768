"""Beam's worker pool, to run beside each of Flink's task managers. It takes that program's arguments.

python -m pipeline.worker_pool --service_port=50000
"""

import sys

from pipeline.beam import listen_on_loopback_only

if __name__ == "__main__":
    # Beam's pool ignores `--beam_plugin`, and Transform's graph needs these ops.
    import tensorflow_text  # noqa: F401
    from apache_beam.runners.worker import worker_pool_main

    listen_on_loopback_only()
    worker_pool_main.main(sys.argv[1:])
