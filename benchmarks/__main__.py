"""Compares Bertline with other libraries, and prints the tables of docs/benchmarks.md."""

import os
import platform
from pathlib import Path

from pipeline import environment


def main() -> None:
    # Before TensorFlow is imported.
    os.environ.update(environment.DEFAULTS, TF_CPP_MIN_LOG_LEVEL="3", PYTHONWARNINGS="ignore")
    import onnxruntime
    import tensorflow as tf

    from benchmarks.common import CASES, parser_with_peer
    from benchmarks.tables import fastest_runtime, load, serving, students, training, trust, whole_job

    tables = {
        "training": training.report,
        "whole-job": whole_job.report,
        "serving": serving.report,
        "fastest-runtime": fastest_runtime.report,
        "load": load.report,
        "students": students.report_students,
        "bulk": students.report_bulk,
        "trust": trust.report,
    }
    parser = parser_with_peer(__doc__)
    parser.add_argument(
        "--work", type=Path, default=Path("out/benchmarks"), help="a new folder for the models"
    )
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument(
        "--cases", nargs="+", metavar="EXAMPLE,ENCODER", type=lambda case: case.split(","), default=CASES
    )
    parser.add_argument("--precision", choices=("float32", "bfloat16"), help="of training's table, for both")
    parser.add_argument("--sets", nargs="+", help="of the whole job and the fastest runtime")
    parser.add_argument("--encoder", default="MiniLM", help="of the whole job, for both")
    parser.add_argument("--seeds", type=int, default=1, help="how often Bertline does each whole job")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    versions = f"TensorFlow {tf.__version__}, ONNX Runtime {onnxruntime.__version__}"
    print(f"{os.cpu_count()} {platform.machine()} cores, {versions}")
    for name in arguments.tables:
        tables[name](arguments)


if __name__ == "__main__":
    main()
