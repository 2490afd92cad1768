"""`bertline kubeflow compile`, `run` and `schedule`."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import Any

from commands.schedule import refuse_forced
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
    with console.temporary_log():
        return {"compile": _compile, "run": _run, "schedule": _schedule}[arguments.action](
            settings, arguments, console
        )


def _compile(settings: Settings, arguments: argparse.Namespace, console: Console) -> int:
    output = Path(arguments.output)
    endings = (".yaml", ".yml") if settings.target == "kfp" else (".yaml", ".yml", ".json")
    if output.suffix not in endings or output.resolve() == Path(arguments.config).resolve():
        raise InputError(f"--output {output}: name a new file that ends in {' or '.join(endings)}.")
    from pipeline.kubeflow.spec import write_package

    job = _job(settings)
    try:
        write_package(job, settings, output)
    except OSError as error:
        raise InputError(f"--output {output}: cannot write there: {error.strerror}.") from error
    if warning := checks.passing_out(settings):
        console.say(f"This spec will refuse to run in a pod. {warning}")
    console.result(f"Wrote {output}")
    return 0


def _run(settings: Settings, arguments: argparse.Namespace, console: Console) -> int:
    checks.check_for_submitting(settings)
    job, service = _job(settings), _service(settings)
    # A volume's files are out of this machine's sight.
    serving = ServingFolder(settings.out) if arguments.wait and settings.out.startswith("gs://") else None
    before = serving and serving.decision()
    run = service.start(job)
    console.result(f"Started {run}")
    if not arguments.wait:
        return 0
    failure = wait_for(lambda: service.failure(run))
    decision = serving and serving.decision()
    if decision and decision != before:
        console.result("\n  ".join([f"{decision['status'].capitalize()}.", *decision["reasons"]]))
        if EXIT_STATUS[decision["status"]]:
            return EXIT_STATUS[decision["status"]]
    elif not failure:
        console.result("Unchanged." if serving else "Finished. Its last step's `status` is the verdict.")
    if failure:
        raise RunFailed(f"The run failed: {failure}")
    return 0


def _schedule(settings: Settings, arguments: argparse.Namespace, console: Console) -> int:
    cron = Cron.parse(arguments.cron)
    refuse_forced(settings)
    checks.check_for_submitting(settings)
    job, service = _job(settings), _service(settings)
    earlier = service.schedules()
    # The new one first, so that a refusal leaves the old one at work.
    console.result(f"Scheduled {settings.pipeline_name} at '{cron}' (UTC) as {service.schedule(job, cron)}")
    for schedule in earlier:
        try:
            service.unschedule(schedule)
        except RunFailed as error:
            raise RunFailed(
                f"The earlier schedule {schedule} is still there too, so run this again. {error}"
            ) from error
        console.result(f"It replaces {schedule}")
    return 0


def _job(settings: Settings) -> dict[str, Any]:
    from pipeline.kubeflow.spec import compile_job

    return compile_job(settings)


def _service(settings: Settings) -> Service:
    if settings.target == "kfp":
        from pipeline.kubeflow.kfp import Kfp

        return Kfp(settings)
    from pipeline.kubeflow.vertex import Vertex

    return Vertex(settings)
