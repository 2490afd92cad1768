"""The commands and their options. The launcher imports this too, so it uses only the standard library."""

import argparse

WORKER_POOL_PORT = 50000
_MODEL_HELP = "an output folder, which stands for its live version, or the folder of one version"
_OUT_HELP = "the output folder of a run"
_CONFIG_HELP = "the settings file, as for `bertline run`"
_DATA_HELP = "a file, a folder or a quoted glob"
_TEXT_HELP = "the text column's name or number (from 1); give it twice for text pairs"
_LABEL_HELP = "the label column; repeat it if each class has a column of 0s and 1s"
_TASK_HELP = "classification (default), multilabel, regression, tagging, qa, embedding or mlm"
_ENCODER_HELP = "default: chosen by --preset"
_WINDOW_HELP = (
    "read only the latest N dated or numbered subfolders of --data (unrelated to the setting `windows`, "
    "which reads long texts in sliding windows)"
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bertline",
        description="Fine-tunes BERT on labelled text, and exports a tested SavedModel for raw text.",
        epilog="Exit status: 0 pushed or unchanged, 1 failure, 2 bad settings or data, 3 rejected by a gate.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    _add_run_options(command("run", "train a model, evaluate it, and push it if it passes the gate"))
    _add_run_options(command("check", "describe the data as `run` would read it, without training"))

    predict = command("predict", "make predictions for texts, lines of standard input, or a file")
    predict.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    predict.add_argument("texts", metavar="TEXT", nargs="*", help="two at a time if the model reads pairs")
    predict.add_argument("--input", metavar="FILE", help="a table to score; its columns are kept")
    predict.add_argument("--output", metavar="FILE", help="a .csv, .tsv or .jsonl file to write")
    predict.add_argument("--text", metavar="COLUMN", action="append", default=[], help=_TEXT_HELP)
    predict.add_argument("--explain", action="store_true", help="list the words behind each prediction")
    predict.add_argument("--json-requests", action="store_true", help=argparse.SUPPRESS)
    _add_runtime(predict)
    _add_set(predict)

    _add_serve_options(command("serve", "serve the live version over HTTP, with TF Serving's REST API"))

    evaluate = command("evaluate", "score a version on a labelled file, and write a report")
    evaluate.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    evaluate.add_argument("--data", metavar="PATH", required=True, help=_DATA_HELP)
    evaluate.add_argument("--against", metavar="MODEL", help="another model to compare it with, row by row")
    evaluate.add_argument("--text", metavar="COLUMN", action="append", help=_TEXT_HELP)
    evaluate.add_argument("--label", metavar="COLUMN", action="append", help=_LABEL_HELP)
    _add_set(evaluate)
    _add_json(evaluate)

    report = command("report", "open the report of the last run, or of an earlier one")
    report.add_argument("out", metavar="OUT", help=_OUT_HELP)
    report.add_argument("run", metavar="RUN", nargs="?", help="a prefix of a run's id, such as 20270104")
    report.add_argument("--no-open", action="store_true", help="only print the report's path")

    tune = command("tune", "find the best learning rate, epochs and encoder, and write a settings file")
    _add_run_options(tune)
    tune.add_argument("--budget", metavar="TIME", default="30m", help="such as 90s or 2h (default: 30m)")
    tune.add_argument(
        "--encoders", metavar="NAME", nargs="+", help="others to try (default: two larger encoders)"
    )
    tune.add_argument("--output", metavar="FILE", help="default: CONFIG.tuned.yaml, or else OUT/tuned.yaml")

    models = command("models", "list the pushed versions and the gate's last decision")
    models.add_argument("out", metavar="OUT", help=_OUT_HELP)
    _add_json(models)

    rollback = command("rollback", "make an earlier version live")
    rollback.add_argument("out", metavar="OUT", help=_OUT_HELP)
    rollback.add_argument("version", metavar="VERSION", type=int, nargs="?", help="default: the previous one")

    export = command("export", "export a version to ONNX or transformers, and check its predictions")
    export.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    export.add_argument("--format", choices=("onnx", "onnx-int8", "huggingface"), default="onnx")
    export.add_argument("--output", metavar="FOLDER", required=True, help="the folder to write")
    export.add_argument("--test-data", metavar="FILE", help="rows to check on (default: its test split)")
    export.add_argument(
        "--max-loss", metavar="DROP", type=float, default=0.01, help="allowed drop in score (default: 0.01)"
    )
    _add_json(export)

    purge = command("purge", "remove stored copies of rows that were deleted from the data")
    purge.add_argument("out", metavar="OUT", help=_OUT_HELP)
    purge.add_argument("--data", metavar="PATH", help="the current data (default: the last run's)")
    _add_set(purge)
    _add_json(purge)

    schedule = command("schedule", "print or install a systemd timer or crontab line for retraining")
    schedule.add_argument("config", metavar="CONFIG.yaml", help=_CONFIG_HELP)
    _add_cron(schedule)
    schedule.add_argument("--with", dest="scheduler", choices=("systemd", "cron"), default="systemd")
    schedule.add_argument("--name", help="replaces any schedule of this name (default: a hash of the path)")
    schedule.add_argument("--install", action="store_true", help="install it instead of printing it")
    _add_kubeflow_actions(command("kubeflow", "compile, run or schedule the pipeline on Kubeflow or Vertex"))

    pool = command("worker-pool", "run Beam's workers beside a Flink task manager")
    pool.add_argument(
        "port", metavar="PORT", type=int, nargs="?", default=WORKER_POOL_PORT, help="default: %(default)s"
    )

    setup = command("setup", "install the runtime (TFX, TensorFlow) now instead of at first use")
    setup.add_argument("--cuda", action="store_true", help="add CUDA even if there is no NVIDIA driver")
    setup.add_argument("--rebuild", action="store_true", help="delete the runtime and build it again")
    _add_json(setup)

    doctor = command("doctor", "describe the runtime and the devices, and check a GPU against the CPU")
    doctor.add_argument("--train", action="store_true", help="check the GPU's code path even without a GPU")
    _add_json(doctor)

    # The entry point of each container in a compiled Kubeflow spec. Having no `help` hides it from --help.
    step = commands.add_parser("step", allow_abbrev=False)
    step.add_argument("--settings", required=True)
    step.add_argument("--executor_class_path", required=True)  # TFX names this option and the next two
    step.add_argument("--json_serialized_invocation_args", required=True)
    step.add_argument("--json_serialized_inputs_spec_args", required=True)
    step.add_argument("--in-training-job", action="store_true")
    return parser


def _add_serve_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL_HELP)
    add("--port", metavar="PORT", type=int, default=8501, help="default: %(default)s; 0 takes a free one")
    add("--host", metavar="ADDRESS", default="127.0.0.1", help="default: %(default)s, this machine only")
    add("--name", metavar="NAME", help="the model's name in URLs (default: the output folder's)")
    add("--log", metavar="FOLDER", help="keep each text and its prediction there (default: keep nothing)")
    add("--token-file", metavar="FILE", help="holds a bearer token to require (default: $BERTLINE_TOKEN)")
    add("--max-bytes", metavar="N", type=int, default=2**20, help="of a request (default: %(default)s)")
    add("--max-queue", metavar="N", type=int, default=256, help="waiting requests (default: %(default)s)")
    _add_runtime(parser)


def _add_runtime(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--runtime",
        choices=("auto", "saved-model"),
        default="auto",
        help="auto (default) uses ONNX Runtime if the version has a model for it that matches its SavedModel",
    )


def _add_kubeflow_actions(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = actions.add_parser(name, help=summary, description=summary)
        subparser.add_argument("config", metavar="CONFIG.yaml", help=_CONFIG_HELP)
        group = subparser.add_argument_group("settings", argument_default=argparse.SUPPRESS)
        group.add_argument("--target", choices=("kfp", "vertex"))
        group.add_argument("--image", metavar="IMAGE", help="the container image, built from the Dockerfile")
        _add_set(subparser)
        return subparser

    action("compile", "write the pipeline's spec").add_argument(
        "--output", metavar="FILE", required=True, help="a .yaml file; for Vertex also .json"
    )
    action("run", "start one run").add_argument("--wait", action="store_true", help="wait until it ends")
    _add_cron(action("schedule", "create a schedule, replacing any with the same pipeline_name"))


def _add_cron(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cron", default="0 3 * * 1", help="a cron expression (default: %(default)s, Mondays at 03:00)"
    )


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG.yaml", nargs="?", help="options override this file")
    group = parser.add_argument_group("settings", argument_default=argparse.SUPPRESS)
    group.add_argument("--data", metavar="PATH", help=_DATA_HELP)
    group.add_argument("--validation-data", metavar="PATH", help="default: 10%% of --data")
    group.add_argument("--test-data", metavar="PATH", help="default: 10%% of --data")
    group.add_argument("--text", metavar="COLUMN", action="append", help=_TEXT_HELP)
    group.add_argument("--label", metavar="COLUMN", action="append", help=_LABEL_HELP)
    group.add_argument("--group", metavar="COLUMN", help="keep rows with the same value in the same split")
    group.add_argument("--window", metavar="N", help=_WINDOW_HELP)
    group.add_argument("--task", metavar="NAME", help=_TASK_HELP)
    group.add_argument("--encoder", metavar="NAME_OR_FOLDER", help=_ENCODER_HELP)
    group.add_argument(
        "--preset", metavar="NAME", help="chooses the encoder: auto (default), fast or accurate"
    )
    group.add_argument("--teacher", metavar="MODEL", help="distil this model into a smaller one")
    group.add_argument("--epochs", metavar="N", help="the maximum (default: chosen from the data's size)")
    group.add_argument("--freeze-encoder", action="store_true", help="train only the task head")
    group.add_argument("--warm-start", action="store_true", help="start from the live model's weights")
    group.add_argument("--force", action="store_true", help="push even if a gate rejects, and record that")
    group.add_argument("--out", metavar="FOLDER", help="the output folder (default: out)")
    _add_set(parser)
    _add_json(parser)


def _add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def _add_set(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help="any other setting")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = build_parser()
    arguments, rest = parser.parse_known_args(argv)
    if arguments.command == "step":
        arguments.argv, arguments.beam_options = argv, rest
    elif arguments.command == "predict":
        # argparse ends the list of texts at the first option, as in `MODEL --explain TEXT`.
        texts_parser = argparse.ArgumentParser(prog="bertline predict", add_help=False)
        texts_parser.add_argument("texts", metavar="TEXT", nargs="*")
        arguments.texts = [*arguments.texts, *texts_parser.parse_args(rest).texts]
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments
