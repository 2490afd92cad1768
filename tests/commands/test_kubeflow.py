import json
from argparse import Namespace
from types import SimpleNamespace

from commands import kubeflow
from pipeline.settings import Settings
from registry.serving_folder import REPORT_JSON, ServingFolder


def test_a_rebuilt_decision_is_not_taken_for_the_new_run(tmp_path, monkeypatch):
    serving, run = ServingFolder(tmp_path), "20270101T000000.000000Z"
    decision = {"status": "rejected", "reasons": ["It is worse."], "digest": "abc", "run": run}
    serving.run_folder(run).mkdir(parents=True)
    (serving.run_folder(run) / REPORT_JSON).write_text(json.dumps(decision))
    (tmp_path / "decision.json").write_text("{")
    service = SimpleNamespace(start_run=lambda job: "run-1")
    monkeypatch.setattr(kubeflow, "_prepare_submission", lambda settings: ({}, service))
    monkeypatch.setattr(kubeflow, "ServingFolder", lambda out: serving)
    monkeypatch.setattr(kubeflow, "wait_for", lambda poll: "")

    printed = []
    settings = Settings(data="gs://data/tickets.csv", out="gs://models/tickets")
    assert kubeflow._run(settings, Namespace(wait=True), SimpleNamespace(result=printed.append)) == 0
    assert printed == ["Started run-1", "Unchanged."]
