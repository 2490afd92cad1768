"""Simulates good and bad weeks of data against a live model, and prints how often the gates are right.

    python -m benchmarks.gate DATA [--seeds 20]

It uses the pipeline's real readers, splits, head solver, decoding and gates. To make a thousand runs
affordable, it skips TFX and the export, and caches the encoder's output for each text.
"""

import argparse
import collections
import csv
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from benchmarks.common import print_row
from benchmarks.weeks import BAD_WEEKS, CORPORA, GOOD_WEEKS, Corpus, Row, Week, Weeks
from evaluation.candidate import apply_gate, gather_evidence
from evaluation.data_gate.checks import LabelledRows, check_data
from evaluation.evaluated_model import EvaluatedModel, PushedModel
from evaluation.model_outputs import ModelOutputs
from evaluation.settings import GateSettings
from models.hardware import detect_hardware
from models.inference.decoders import Predictions
from models.preparation import PreparedDataset
from models.settings import FAST_ENCODER, TrainingSettings
from models.split import Split
from models.tasks.head import head_outputs
from models.tasks.serving_graph import to_dense, to_numpy
from models.tasks.tagging.task import Tagging
from models.training.backbones import EncoderBackbone
from models.training.frozen import EncodedSplit, fit_head
from models.training.learner import Learner
from preprocessing.datasets.dataset import read_dataset
from preprocessing.features import KEY, LABEL, NEAR_COPY_KEY
from preprocessing.label_names import LabelMap
from preprocessing.labels.base import Rows
from preprocessing.labels.by_task import label_reader_for
from preprocessing.settings import DataSettings
from registry.records import Manifest
from tests.records import toy_manifest

TINY_ENCODER = "google/bert_uncased_L-2_H-128_A-2"
# The tiny encoder, frozen, finds too few emotions and entities to be worth serving.
ENCODERS = {"classification": TINY_ENCODER} | dict.fromkeys(("multilabel", "tagging"), FAST_ENCODER)


class Outcome(NamedTuple):
    # None if the run was stopped or its candidate rejected.
    pushed: PushedModel | None
    reasons: list[str]


def write_rows(path: Path, rows: Sequence[Row]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path


class Simulator:
    def __init__(self, task: str, folder: Path) -> None:
        self._settings = TrainingSettings(
            task=task, encoder=ENCODERS[task], max_length=128, freeze_encoder=True
        )
        self._folder = folder
        self._learner: Learner | None = None
        self._features: dict[str, np.ndarray] = {}

    def run(
        self,
        rows: Sequence[Row],
        live: PushedModel | None,
        label_map: dict[str, str | None],
        force: bool = False,
    ) -> Outcome:
        """Does what `bertline run --freeze-encoder` does."""
        data = DataSettings(data=str(write_rows(self._folder / "rows.csv", rows)), label_map=label_map)
        prepared = PreparedDataset(read_dataset(data, label_reader_for(self._settings.task)), self._settings)
        tables, profile = prepared.dataset.splits, prepared.profile()
        live = live and dataclasses.replace(live, label_map=LabelMap(label_map))
        index = LabelledRows.of(
            tables, lambda split, numbers: {"text": tables[split]["text"].take(numbers).to_pylist()}
        )
        findings, record = check_data(profile, index, live, allow_leaks=False)
        if (severe := [finding.message for finding in findings if finding.severe]) and not force:
            return Outcome(None, severe)

        trained_keys = [
            tables[split][key].to_numpy() for split in ("train", "validation") for key in (KEY, NEAR_COPY_KEY)
        ]
        manifest = toy_manifest(**profile.to_json())
        candidate = EvaluatedModel(manifest, self._train(prepared), np.concatenate(trained_keys), record)
        outputs = ModelOutputs.of(candidate, live, tables["test"].to_pydict(), None)
        evidence = gather_evidence(
            outputs, outputs.comparison.slices(), manifest, live.manifest if live else None
        )
        verdict = apply_gate(evidence, outputs.comparison, GateSettings(), notes=[], live_version=None)
        gate = manifest.gate = verdict.gate
        manifest.confusions = verdict.confusions
        return Outcome(candidate if force or not gate.faults else None, gate.faults + gate.merits)

    def _train(self, prepared: PreparedDataset) -> Callable[[Rows, str], Predictions]:
        task, tables = prepared.task, (prepared.dataset.splits["train"], prepared.validation_table)
        train, validation = (
            EncodedSplit(
                Split(self._encode(prepared, table["text"].to_pylist()), split.targets),
                np.arange(len(table)),
                split.rows,
            )
            for table, split in zip(tables, prepared.splits, strict=True)
        )
        head, _, _ = fit_head(task, {}, train, validation, self._settings)
        fitted = task.objective.validate(
            head_outputs(head, validation.split.rows).numpy(), validation.split.targets
        )

        def call_signature(texts: Rows, signature: str) -> Predictions:
            outputs = head_outputs(head, self._encode(prepared, texts["text"]))
            model: Any = SimpleNamespace(
                layout=prepared.layout,
                validation=fitted,
                in_chunks=lambda function, columns: function(columns),
                tokenize=lambda columns: prepared.tokenize(columns.values()),
                outputs=lambda _: outputs,
                window_outputs=lambda _: outputs,
            )
            return to_numpy(to_dense(task.head.serve(model, {"text": tf.constant(texts["text"])})))

        return call_signature

    def _encode(self, prepared: PreparedDataset, texts: Sequence[str]) -> np.ndarray:
        if missing := list(dict.fromkeys(text for text in texts if text not in self._features)):
            learner, task = self._learner or self._new_learner(prepared), prepared.task
            labels = [prepared.dataset.splits["train"][LABEL][0].as_py()] * len(missing)
            columns = prepared.tokenize([missing])
            rows = task.objective.examples(prepared.layout, columns, labels).rows
            # A text has one feature vector, or in tagging one for each unit.
            vector_counts = np.ones(len(missing), int)
            if isinstance(task, Tagging):
                _, units = task.objective.sequences(prepared.layout, columns)
                vector_counts = np.bincount(units.rows, minlength=len(missing))
            features = learner.features(rows, np.arange(len(rows))).astype(np.float16)
            self._features.update(
                zip(missing, np.split(features, np.cumsum(vector_counts)[:-1]), strict=True)
            )
        return np.concatenate([self._features[text] for text in texts], dtype=np.float32)

    def _new_learner(self, prepared: PreparedDataset) -> Learner:
        architecture, task = prepared.checkpoint.architecture, prepared.task
        backbone = EncoderBackbone.of(architecture, task, self._settings, prepared.layout.max_length)
        hardware = detect_hardware(self._settings, architecture.width)
        self._learner = Learner(backbone, task, prepared.checkpoint.weights(), hardware, self._settings)
        return self._learner


def as_release_0_3(live: PushedModel) -> PushedModel:
    """Returns the version without its confusion matrix and label record, which release 0.4 added."""
    manifest = Manifest(**live.manifest.to_json("confusions"))
    return dataclasses.replace(live, manifest=manifest, label_record=None)


class ScenarioResult(NamedTuple):
    is_correct: bool
    reasons: list[str]
    # For a pushed model: its reported score minus its score on the rows that no scenario uses.
    overestimate: float | None


def run_scenarios(
    simulator: Simulator, corpus: Corpus, seed: int, scenarios: Sequence[str], old_release: bool = False
) -> dict[str, ScenarioResult]:
    weeks = Weeks(corpus, seed)

    @functools.cache
    def live_model(rows: tuple[Row, ...]) -> PushedModel | None:
        live = simulator.run(rows, None, {}, force=True).pushed
        return as_release_0_3(live) if live and old_release else live

    def result(scenario: str, week: Week) -> ScenarioResult:
        live = live_model(tuple(week.before)) if week.before else None
        model, reasons = simulator.run(week.rows, live, week.label_map)
        if scenario in BAD_WEEKS:
            names_classes = all(repr(name) in " ".join(reasons) for name in week.affected_classes)
            return ScenarioResult(not model and names_classes, reasons, None)
        if not model:
            return ScenarioResult(False, reasons, None)
        texts, labels = zip(*corpus.renamed(weeks.unused, week.label_map), strict=True)
        unused = {"text": texts, LABEL: labels}
        true_score = model.task.metrics.row_scores(model.predict(unused), unused).mean()
        return ScenarioResult(True, reasons, model.manifest.gate.overall.score - float(true_score))

    return {name: result(name, weeks.build((BAD_WEEKS | GOOD_WEEKS)[name])) for name in scenarios}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder that holds banking77/ and the others")
    parser.add_argument("--sets", nargs="+", choices=CORPORA, default=list(CORPORA))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="", help="run only the scenarios whose name contains this text")
    parser.add_argument(
        "--old-release", action="store_true", help="give the live version only what 0.3 stored"
    )
    arguments = parser.parse_args()
    scenarios = [scenario for scenario in BAD_WEEKS | GOOD_WEEKS if arguments.only in scenario]
    # By data set and then by scenario, the result of each seed.
    results: dict[str, dict[str, list[ScenarioResult]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.sets:
            corpus = CORPORA[name](arguments.data)
            # With the larger encoder, the scenarios that repeat each text six times would take hours.
            chosen = [title for title in scenarios if corpus.task == "classification" or "six" not in title]
            simulator, results[name] = Simulator(corpus.task, Path(folder)), collections.defaultdict(list)
            for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
                seed_results = run_scenarios(simulator, corpus, seed, chosen, arguments.old_release)
                for title, result in seed_results.items():
                    results[name][title].append(result)
                    if not result.is_correct:
                        print(f"Wrong: {name}, seed {seed}, {title}: {' '.join(result.reasons)}", flush=True)
    print_row(f"Right decisions in {arguments.seeds} seeds", *results, heading=True)
    for scenario in scenarios:
        columns = [by_scenario[scenario] for by_scenario in results.values()]
        print_row(scenario, *(sum(run.is_correct for run in runs) if runs else "" for runs in columns))
    print_row("Reported score minus true score, in points", *results, heading=True)
    for scenario in (scenario for scenario in scenarios if scenario in GOOD_WEEKS):
        gaps = (
            [run.overestimate for run in by_scenario[scenario] if run.overestimate is not None]
            for by_scenario in results.values()
        )
        print_row(scenario, *(f"{100 * np.mean(values):+.1f}" if values else "" for values in gaps))


if __name__ == "__main__":
    main()
