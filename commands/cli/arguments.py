"""The commands and their options. The launcher reads them too, so this needs only the standard library."""

import argparse

WORKER_POOL_PORT = 50000
_SIDES = ("invocation", "inputs_spec")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bertline",
        description="Labelled text in, a checked SavedModel that takes raw text out.",
        epilog="Exit status: 0 pushed or unchanged, 1 failure, 2 bad settings or data, 3 rejected by a gate.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    _add_run_options(command("run", "train, judge and push a model"))
    _add_run_options(command("check", "read the data as `run` would and describe it; trains nothing"))

    predict = command("predict", "answer for texts, standard input's lines, or a file")
    predict.add_argument("model", metavar="MODEL", help="an output folder (its live version), or a version")
    predict.add_argument("texts", metavar="TEXT", nargs="*", help="two at a time for a model of pairs")
    predict.add_argument("--input", metavar="FILE", help="a table to score; its columns are kept")
    predict.add_argument("--output", metavar="FILE", help="a .csv, .tsv or .jsonl file to write")
    predict.add_argument(
        "--text", metavar="COLUMN", action="append", default=[], help="the input's text column"
    )
    predict.add_argument("--explain", action="store_true", help="add the words that drove each answer")
    _add_set(predict)

    evaluate = command("evaluate", "score a version on a labelled file, and write a report")
    evaluate.add_argument("model", metavar="MODEL", help="an output folder (its live version), or a version")
    evaluate.add_argument(
        "--data", metavar="PATH", required=True, help="a file, a folder or a quoted pattern"
    )
    evaluate.add_argument("--against", metavar="MODEL", help="another model to compare it with, row by row")
    evaluate.add_argument("--text", metavar="COLUMN", action="append", help="twice for a pair")
    evaluate.add_argument(
        "--label", metavar="COLUMN", action="append", help="repeated for columns of 0 and 1"
    )
    _add_set(evaluate)
    _add_json(evaluate)

    report = command("report", "open the last run's report")
    report.add_argument("out", metavar="OUT")
    report.add_argument(
        "run", metavar="RUN", nargs="?", help="the start of another run's name, such as 20270104"
    )
    report.add_argument("--no-open", action="store_true", help="only print its path")

    tune = command(
        "tune", "search learning rate, epochs and encoder on validation, and write a settings file"
    )
    _add_run_options(tune)
    tune.add_argument(
        "--budget", metavar="TIME", default="30m", help="such as 90s, 45m or 2h (default: %(default)s)"
    )
    tune.add_argument(
        "--encoders", metavar="NAME", nargs="+", help="the others to try; default: two larger ones"
    )
    tune.add_argument("--output", metavar="FILE", help="default: CONFIG.tuned.yaml, or else OUT/tuned.yaml")

    models = command("models", "list the versions and the last decision")
    models.add_argument("out", metavar="OUT")
    _add_json(models)

    rollback = command("rollback", "make an earlier version live")
    rollback.add_argument("out", metavar="OUT")
    rollback.add_argument(
        "version", metavar="VERSION", type=int, nargs="?", help="default: the model before the live one"
    )

    export = command("export", "write a version as ONNX or for transformers, if it answers the same")
    export.add_argument("model", metavar="MODEL", help="an output folder (its live version), or a version")
    export.add_argument("--format", choices=("onnx", "onnx-int8", "huggingface"), default="onnx")
    export.add_argument("--output", metavar="FOLDER", required=True)
    export.add_argument(
        "--test-data", metavar="FILE", help="rows to check on; default: the model's test split"
    )
    export.add_argument(
        "--max-loss",
        metavar="SHARE",
        type=float,
        default=0.01,
        help="of the test score (default: %(default)s)",
    )
    _add_json(export)

    purge = command("purge", "remove stored copies of the rows that have left the data")
    purge.add_argument("out", metavar="OUT")
    purge.add_argument("--data", metavar="PATH", help="default: what the last run read")
    _add_set(purge)
    _add_json(purge)

    schedule = command("schedule", "print or install a systemd timer or a crontab line")
    schedule.add_argument("config", metavar="CONFIG.yaml")
    _add_cron(schedule)
    schedule.add_argument("--with", dest="scheduler", choices=("systemd", "cron"), default="systemd")
    schedule.add_argument(
        "--name", help="a schedule of the same name is replaced (default: from the file's path)"
    )
    schedule.add_argument(
        "--install", action="store_true", help="install it for this user instead of printing it"
    )
    _add_kubeflow_actions(command("kubeflow", "compile, run or schedule the pipeline for KFP or Vertex"))

    pool = command("worker-pool", "run Beam's workers beside one of Flink's task managers")
    pool.add_argument("port", metavar="PORT", type=int, nargs="?", default=WORKER_POOL_PORT)

    setup = command("setup", "build the runtime now, instead of at the first command")
    setup.add_argument("--cuda", action="store_true", help="add CUDA even if there is no NVIDIA driver")
    setup.add_argument("--rebuild", action="store_true", help="start again from an empty folder")
    _add_json(setup)

    doctor = command("doctor", "describe the runtime and the devices, and check a GPU against the CPU")
    doctor.add_argument("--train", action="store_true", help="check the GPU's code path even without a GPU")
    _add_json(doctor)

    # What a compiled spec calls. With no `help`, it is not listed. The long names are TFX's.
    step = commands.add_parser("step", allow_abbrev=False)
    for name in ("settings", "executor_class_path", *(f"json_serialized_{side}_args" for side in _SIDES)):
        step.add_argument(f"--{name}", required=True)
    step.add_argument("--in-training-job", action="store_true")
    return parser


def _add_kubeflow_actions(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        own = actions.add_parser(name, help=summary, description=summary)
        own.add_argument("config", metavar="CONFIG.yaml", help="the settings file, as for `bertline run`")
        group = own.add_argument_group("settings", argument_default=argparse.SUPPRESS)
        group.add_argument("--target", choices=("kfp", "vertex"))
        group.add_argument("--image", metavar="IMAGE", help="built from the Dockerfile")
        _add_set(own)
        return own

    action("compile", "write the pipeline's spec").add_argument(
        "--output", metavar="FILE", required=True, help="a .yaml file; for Vertex also .json"
    )
    action("run", "start one run").add_argument("--wait", action="store_true", help="wait for its end")
    _add_cron(action("schedule", "create the schedule, or replace the one of the same pipeline_name"))


def _add_cron(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cron", default="0 3 * * 1", help="five fields (default: %(default)s, Mondays at 03:00)"
    )


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG.yaml", nargs="?", help="settings; options override it")
    group = parser.add_argument_group("settings", argument_default=argparse.SUPPRESS)
    group.add_argument("--data", metavar="PATH", help="a file, a folder or a quoted pattern")
    group.add_argument("--validation-data", metavar="PATH", help="default: a tenth of the data")
    group.add_argument("--test-data", metavar="PATH", help="default: a tenth of the data")
    group.add_argument(
        "--text", metavar="COLUMN", action="append", help="a name, or a number from 1; twice for a pair"
    )
    group.add_argument("--label", metavar="COLUMN", action="append", help="repeated for columns of 0 and 1")
    group.add_argument("--group", metavar="COLUMN", help="rows with one value stay in one split")
    group.add_argument(
        "--window", metavar="N", help="use the latest N dated or numbered subfolders of --data"
    )
    group.add_argument(
        "--task",
        metavar="NAME",
        help="classification (default), multilabel, regression, tagging, qa, embedding or mlm",
    )
    group.add_argument(
        "--encoder", metavar="NAME_OR_FOLDER", help="default: sentence-transformers/all-MiniLM-L6-v2"
    )
    group.add_argument("--teacher", metavar="MODEL", help="train a smaller model to imitate this one")
    group.add_argument("--epochs", metavar="N", help="the most; default: from the data's size")
    group.add_argument("--freeze-encoder", action="store_true", help="train the head only")
    group.add_argument("--warm-start", action="store_true", help="start from the live model")
    group.add_argument("--force", action="store_true", help="push whatever the gates say, and record that")
    group.add_argument("--out", metavar="FOLDER", help="default: out")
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
        # argparse closes the list of texts at the first option, as in `MODEL --explain TEXT`.
        later = argparse.ArgumentParser(prog="bertline predict", add_help=False)
        later.add_argument("texts", metavar="TEXT", nargs="*")
        arguments.texts = [*arguments.texts, *later.parse_args(rest).texts]
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments
