"""Optuna's search over encoder, learning rate and epochs. The test split plays no part."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from commands.tune.budget import Budget, OutOfTime
from common.digests import digest_of
from common.errors import InputError
from common.progress import log
from models.preparation import PreparedDataset
from models.training.distillation import student_size
from models.training.job import JobFolders, training_rows
from models.training.loop import Attempt
from models.training.recipe import TrainingResult
from models.training.schedule import plan
from pipeline.settings import Settings
from preprocessing.datasets.dataset import Dataset

# Of what each encoder would have without tuning. They are few, so that no trial is nearly another.
_RATE_FACTORS = (0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0)
_EPOCH_FACTORS = (0.5, 1.0, 1.5, 2.0, 3.0)
_UNCHANGED = {"rate": _RATE_FACTORS.index(1), "epochs": _EPOCH_FACTORS.index(1)}
# Tried before the sampler takes over, as steps along those factors.
_FIRST_MOVES = (("rate", 2), ("epochs", 2), ("rate", -1))
# The search ends when this many proposals in a row were tried before, or would not fit the budget.
_MOST_PASSES = 40
# The frozen encoder's pass over the data, in epochs of fine-tuning.
_ENCODING_EPOCHS = 0.3
_STAGES = 3
_MOST_DEATHS = 3
# Each task's validation figures have one of these.
_SCORES = ("accuracy", "row_f1", "closeness", "f1", "exact_windows", "recall")

type Changes = dict[str, Any]


class Search:
    def __init__(
        self, settings: Settings, dataset: Dataset, others: list[str], folder: Path, budget: Budget
    ) -> None:
        self._settings, self._encoders = settings, [settings.encoder, *others]
        self._folder, self._budget = folder, budget
        self._prepared: dict[str, PreparedDataset | None] = {}
        self._dataset = dataclasses.replace(
            dataset, splits={name: rows for name, rows in dataset.splits.items() if name != "test"}
        )
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(
            # Optuna takes the address for a format string.
            storage=f"sqlite:///{folder / 'study.sqlite'}".replace("{", "{{").replace("}", "}}"),
            study_name="bertline",
            load_if_exists=True,
            sampler=optuna.samplers.TPESampler(n_startup_trials=4, seed=settings.seed),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
        )

    def run(self) -> dict[str, Any]:
        stopped = self._trials(TrialState.RUNNING)
        for trial in stopped:
            self._study.tell(trial.number, state=TrialState.FAIL)
        given = {"encoder": 0, **_UNCHANGED}
        faster, longer, slower = ({name: _UNCHANGED[name] + step} for name, step in _FIRST_MOVES)
        others = [{"encoder": number} for number in range(1, len(self._encoders))]
        moves = [{}, *(one.params for one in stopped), faster, longer, *others, slower]
        first, passes = [given | move for move in moves], 0
        with contextlib.suppress(OutOfTime):
            while passes < _MOST_PASSES:
                if first:
                    self._study.enqueue_trial(first.pop(0))
                passes = 0 if self._try(self._study.ask()) else passes + 1
        return self._findings()

    def _try(self, trial: optuna.Trial) -> bool:
        """Whether it was trained. One that is cut off stays running, for the next sitting to take up."""
        encoder = self._encoders[trial.suggest_categorical("encoder", range(len(self._encoders)))]
        rate = _RATE_FACTORS[trial.suggest_int("rate", 0, len(_RATE_FACTORS) - 1)]
        epochs = _EPOCH_FACTORS[trial.suggest_int("epochs", 0, len(_EPOCH_FACTORS) - 1)]
        with self._budget.enforced():
            prepared = self._prepare(encoder)
            changes, work = self._changes(prepared, rate, epochs) if prepared else ({}, 0.0)
        checkpoint = self._folder / digest_of(changes)[:16]
        tried = [one.user_attrs["changes"] for one in self._trials(TrialState.COMPLETE, TrialState.PRUNED)]
        # One that dies again and again, as for lack of memory, must not keep the others from their turn.
        hopeless = changes and self._deaths(changes) >= _MOST_DEATHS
        if not prepared or changes in tried or hopeless or not (checkpoint.exists() or self._fits(work)):
            self._study.tell(trial, state=TrialState.FAIL)
            return False

        trial.set_user_attr("changes", changes)
        log.info("trial %d: %s", len(tried) + 1, describe(changes))
        try:
            with self._budget.enforced():
                trained, seconds = self._train(trial, prepared, changes, checkpoint)
        except optuna.TrialPruned:
            log.info("stopped, since it lags behind the earlier trials")
            self._study.tell(trial, state=TrialState.PRUNED)
        except OutOfTime:
            trial.set_user_attr("out_of_time", True)
            raise
        # Such as an encoder whose weights cannot be fetched. The trials so far still have a result.
        except Exception as error:
            if not changes:
                raise
            log.warning("it failed: %s", str(error).strip().partition("\n")[0][:300])
            self._study.tell(trial, state=TrialState.PRUNED)
        else:
            figures = trained.best.validation
            kept = {name: value for name, value in figures.items() if name in ("loss", *_SCORES)}
            trial.set_user_attr("figures", kept)
            log.info("validation loss %.4f, in %.0f s", figures["loss"], seconds)
            # A resumed trial's time says nothing of a whole one's.
            trial.set_user_attr("pace", None if trained.summary["resumed_from_step"] else seconds / work)
            self._study.tell(trial, figures["loss"])
        checkpoint.unlink(missing_ok=True)
        return True

    def _train(
        self, trial: optuna.Trial, prepared: PreparedDataset, changes: Changes, checkpoint: Path
    ) -> tuple[TrainingResult, float]:
        job, reported = prepared.job, set()
        schedule = dataclasses.replace(
            job.schedule,
            epochs=changes.get("epochs", job.schedule.epochs),
            peak_rate=changes.get("learning_rate", job.schedule.peak_rate),
        )
        job = dataclasses.replace(job, schedule=schedule)

        def watch(attempt: Attempt) -> None:
            if (epoch := attempt.epochs) in attempt.figures and epoch not in reported:
                reported.add(epoch)
                # A long schedule is still at a high rate after one epoch, so trials are compared by the
                # share of their own schedule that is done.
                trial.report(attempt.figures[epoch]["loss"], _STAGES * epoch // attempt.schedule.epochs)
                if changes and not attempt.finished and trial.should_prune():
                    raise optuna.TrialPruned

        started, start = time.monotonic(), self._folder / f"start-{digest_of(prepared.settings.encoder)[:16]}"
        return job.run(JobFolders(str(checkpoint), start=str(start)), watch=watch), time.monotonic() - started

    def _prepare(self, encoder: str) -> PreparedDataset | None:
        """None for another encoder that does not suit the data or the settings."""
        if encoder not in self._prepared:
            try:
                prepared = PreparedDataset(
                    self._dataset, self._settings.model_copy(update={"encoder": encoder})
                )
                if prepared.task.scores_every_word and encoder != self._encoders[0]:
                    raise InputError("losses over different vocabularies cannot be compared.")
                self._prepared[encoder] = prepared
            except InputError as error:
                if encoder == self._encoders[0]:
                    raise
                log.info("%s is left out: %s", encoder, error)
                self._prepared[encoder] = None
        return self._prepared[encoder]

    def _changes(self, prepared: PreparedDataset, rate: float, epochs: float) -> tuple[Changes, float]:
        """The settings that differ from the given ones, and a measure of the work that they mean."""
        settings, size = prepared.settings, student_size(prepared.checkpoint, prepared.settings)
        _, usual = plan(size, prepared.task, 0, training_rows(prepared.splits), settings)
        changes: Changes = {"encoder": settings.encoder} if settings.encoder != self._encoders[0] else {}
        count = 0 if settings.freeze_encoder else max(round(usual.epochs * epochs), 1)
        if count and count != usual.epochs:
            changes["epochs"] = count
        if count and rate != 1:
            changes["learning_rate"] = min(float(f"{usual.peak_rate * rate:.3g}"), 1.0)
        return changes, size.layers * size.width**2 * (count + _ENCODING_EPOCHS)

    def _deaths(self, changes: Changes) -> int:
        failed = (one.user_attrs for one in self._trials(TrialState.FAIL))
        return sum(one.get("changes") == changes and not one.get("out_of_time") for one in failed)

    def _fits(self, work: float) -> bool:
        paces = [pace for one in self._trials(TrialState.COMPLETE) if (pace := one.user_attrs["pace"])]
        return work * min(paces, default=0) <= self._budget.left()

    def _findings(self) -> dict[str, Any]:
        """The best has the lowest loss among those that score no less than the given settings."""
        complete = [one.user_attrs for one in self._trials(TrialState.COMPLETE)]
        default: dict[str, Any] = next(
            (one for one in complete if not one["changes"]), {"changes": {}, "figures": None}
        )
        usual = default["figures"] or {}
        sound = [
            one
            for one in complete
            if usual and all(one["figures"][name] >= usual[name] for name in usual if name in _SCORES)
        ]
        best = min([default, *sound], key=lambda one: (one["figures"] or {}).get("loss", 0))
        return {
            "settings": best["changes"],
            "default": default["figures"],
            "best": best["figures"],
            "trials": {"complete": len(complete), "pruned": len(self._trials(TrialState.PRUNED))},
        }

    def _trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self._study.get_trials(False, states)


def describe(changes: Changes) -> str:
    return ", ".join(f"{name} {value}" for name, value in changes.items()) or "the given settings"
