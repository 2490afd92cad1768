"""`bertline kubeflow`: compiles, runs or schedules the pipeline on Kubeflow Pipelines or Vertex AI."""

import argparse
import re
from pathlib import Path
from typing import Any

from common.console import Console
from common.errors import InputError, RunFailed
from pipeline.kubeflow import checks
from pipeline.kubeflow.service import Service, wait_for
from pipeline.outcome import EXIT_STATUS
from pipeline.scheduling.cron import Cron
from pipeline.settings import Settings, settings_from
from registry.serving_folder import ServingFolder


def main(arguments: argparse.Namespace, console: Console) -> int:
    settings = settings_from(arguments)
    if not settings.pipeline_name:
        stem = re.sub("[^a-z0-9]+", "-", Path(arguments.config).stem.lower())
        settings = settings.model_copy(update={"pipeline_name": f"bertline-{stem[:50]}".rstrip("-")})
    checks.check_for_compiling(settings)
    action = {"compile": _compile, "run": _run, "schedule": _schedule}[arguments.action]
    with console.temporary_log():
        return action(settings, arguments, console)


def _compile(settings: Settings, arguments: argparse.Namespace, console: Console) -> int:
    output = Path(arguments.output)
    suffixes = (".yaml", ".yml") if settings.target == "kfp" else (".yaml", ".yml", ".json")
    if output.suffix not in suffixes or output.resolve() == Path(arguments.config).resolve():
        raise InputError(f"--output {output}: name a new file that ends in {' or '.join(suffixes)}.")
    from pipeline.kubeflow.spec import compile_job, write_package

    job = compile_job(settings)
    try:
        write_package(job, settings, output)
    except OSError as error:
        raise InputError(f"--output {output}: cannot write there: {error.strerror}.") from error
    if warning := checks.ephemeral_output_error(settings):
        console.say(f"This spec will refuse to run in a pod. {warning}")
    console.result(f"Wrote {output}")
    return 0


def _run(settings: Settings, arguments: argparse.Namespace, console: Console) -> int:
    job, service = _prepare_submission(settings)
    # The decision can be read from a bucket, but not from a volume of the cluster.
    serving = ServingFolder(settings.out) if arguments.wait and settings.out.startswith("gs://") else None
    previous = serving and serving.decision()
    run = service.start_run(job)
    console.result(f"Started {run}")
    if not arguments.wait:
        return 0
    failure = wait_for(lambda: service.poll(run))
    decision = serving and serving.decision()
    if decision and not (previous and previous.run == decision.run):
        console.result("\n  ".join([f"{decision.status.capitalize()}.", *decision.reasons]))
        if EXIT_STATUS[decision.status]:
            return EXIT_STATUS[decision.status]
    elif not failure:
        console.result("Unchanged." if serving else "Finished. See `status` on the run's last step.")
    if failure:
        raise RunFailed(f"The run failed: {failure}")
    return 0


def _schedule(settings: Settings, arguments: argparse.Namespace, console: Console) -> int:
    cron = Cron.parse(arguments.cron)
    settings.check_for_scheduling()
    job, service = _prepare_submission(settings)
    earlier = service.list_schedules()
    # The new schedule is created first, so that the old one stays active if that fails.
    created = service.create_schedule(job, cron)
    console.result(f"Scheduled {settings.pipeline_name} at '{cron}' (UTC) as {created}")
    for schedule in earlier:
        try:
            service.delete_schedule(schedule)
        except RunFailed as error:
            raise RunFailed(
                f"The earlier schedule {schedule} is still there too. Run this command again. {error}"
            ) from error
        console.result(f"It replaces {schedule}")
    return 0


def _prepare_submission(settings: Settings) -> tuple[dict[str, Any], Service]:
    """Returns the compiled job and the service that will run it, after checking the settings."""
    checks.check_for_submitting(settings)
    from pipeline.kubeflow.spec import compile_job

    if settings.target == "kfp":
        from pipeline.kubeflow.kfp import Kfp

        return compile_job(settings), Kfp(settings)
    from pipeline.kubeflow.vertex import Vertex

    return compile_job(settings), Vertex(settings)
