"""The executor of TFX's Pusher. The stock one copies straight into the folder that a server watches."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from tfx.components.pusher import executor

from components import artifacts
from components.digests import CODE_ROOT
from components.serving_folder import MANIFEST, ServingFolder
from preprocessing.errors import RunFailed
from preprocessing.places import place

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
            version = serving.push(place(model), manifest, over=over, check=check_in_fresh_process)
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


def check_in_fresh_process(folder: Path) -> None:
    command = [sys.executable, "-m", "models.serving_check", str(folder)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    # `-m` looks in the working directory first, where a user may have a `models` package of their own.
    result = subprocess.run(
        command, cwd=CODE_ROOT, env=environment, capture_output=True, text=True, timeout=_CHECK_SECONDS
    )
    if result.returncode:
        sys.stderr.write(result.stderr)
        cause = result.stderr.strip().rpartition("\n")[2]
        raise RunFailed(f"The model failed the check before the push, and was not pushed: {cause}")
