"""The executor of TFX's Pusher. The stock one copies straight into the folder that a server watches."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from tfx.components.pusher import executor
from tfx.dsl.io import fileio
from tfx.utils import io_utils

from components import artifacts
from components.digests import CODE_ROOT
from components.model_card import model_card
from components.serving_folder import DETAILS, SUSPECT_LABELS, ServingFolder
from models.versions import MANIFEST
from preprocessing.errors import RunFailed
from preprocessing.places import place, replacing

_CHECK_SECONDS = 600


class Executor(executor.Executor):
    def Do(
        self, input_dict: dict[str, Any], output_dict: dict[str, Any], exec_properties: dict[str, Any]
    ) -> None:
        config, [pushed] = json.loads(exec_properties["custom_config"]), output_dict["pushed_model"]
        serving, model = ServingFolder(config["out"]), self.GetModelPath(input_dict)
        manifest = artifacts.read_json(model, MANIFEST)
        gate = artifacts.read_json(input_dict["model_blessing"][0].uri, artifacts.VERDICT)
        metrics, over = gate.pop("metrics"), gate["live_version"]
        serving.require_live(over)
        live = serving.manifest(over) if over else None

        review = os.path.join(input_dict["model_blessing"][0].uri, artifacts.REVIEW)
        for name in (name for name in (DETAILS, SUSPECT_LABELS) if fileio.exists(os.path.join(review, name))):
            with replacing(serving.run_folder(config["run"]) / name) as file:
                file.write(io_utils.read_bytes_file(os.path.join(review, name)))

        self._MarkNotPushed(pushed)
        if not self.CheckBlessing(input_dict):
            status, reasons = "rejected", gate["faults"]
        elif live and live["model_id"] == manifest["model_id"]:
            status, reasons = "unchanged", ["The candidate is the model that is live already."]
        else:
            status = "pushed"
            reasons = [f"Forced, although: {fault}" for fault in gate["faults"]] + gate["merits"]
            earlier = live["withdrawn"] if live else {}
            withdrawn = {key: value for key, value in earlier.items() if value != manifest["material"]}
            manifest |= {
                "settings": config["settings"],
                "metrics": metrics,
                "gate": gate,
                "withdrawn": withdrawn,
            }
            version = serving.push(
                place(model), manifest, over=over, card=model_card(manifest), check=check_in_fresh_process
            )
            self._MarkPushed(pushed, str(serving.folder(version)), str(version))

        decision = {
            "status": status,
            "reasons": reasons + gate["notes"],
            "digest": config["digest"],
            "run": config["run"],
            "rows": manifest["data"]["rows"],
            "metrics": metrics,
            "training": manifest["training"],
            "gate": gate,
            "data": manifest["data"],
            "tokens": manifest["tokens"],
        }
        artifacts.write_json(pushed.uri, artifacts.DECISION, decision)
        serving.record(decision)


@functools.cache
def checker() -> subprocess.Popen[str]:
    """A fresh process that waits for a folder. Called early, it imports TensorFlow beside another step."""
    return subprocess.Popen(
        [sys.executable, "-m", "models.serving_check"],
        # `-m` looks in the working directory first, where a user may have a `models` package of their own.
        cwd=CODE_ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def check_in_fresh_process(folder: Path) -> None:
    process = checker()
    checker.cache_clear()
    try:
        _, errors = process.communicate(json.dumps(str(folder)), _CHECK_SECONDS)
    finally:
        process.kill()
    if process.returncode:
        sys.stderr.write(errors)
        cause = errors.strip().rpartition("\n")[2]
        raise RunFailed(f"The model failed the check before the push, and was not pushed: {cause}")
