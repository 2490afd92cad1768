"""Runs a compiled spec without a cluster: each task is a process that is given its ExecutorInput.

The KFP dialect follows kubeflow/pipelines 2.17 (`v2/driver`, `v2/component/launcher_v2.go`, `argocompiler`).
Vertex's backend is closed, so its dialect follows what TFX's entry point and its tests expect.
"""

import copy
import functools
import graphlib
import itertools
import json
import os
import re
import shutil
from pathlib import Path

import yaml
from google.protobuf import json_format
from kfp.pipeline_spec import pipeline_spec_pb2

from tests.cli import Started

_CONDITION = re.compile(r"\(inputs\.artifacts\['(.+)'\]\.artifacts\[0\]\.metadata\['(\w+)'\] == ([\d.]+)\)")
_NUMBERS = itertools.count(1)


def load_spec(path):
    document = next(yaml.safe_load_all(Path(path).read_text()))
    return document.get("pipelineSpec", document)


def enter(folder, environment):
    os.chdir(folder)
    os.environ.update(environment)


class Vertex:
    """Typed inputs, and artifacts that every step reaches where they lie."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def run(self, spec):
        """The tasks that ran, with their outputs or else their failed process."""
        tasks, results = spec["root"]["dag"]["tasks"], {}
        needs = {name: task.get("dependentTasks", []) for name, task in tasks.items()}
        for name in graphlib.TopologicalSorter(needs).static_order():
            # Argo's `depends` asks for success, so what follows a skipped or failed task is left out.
            if all(isinstance(results.get(need), dict) for need in needs[name]):
                inputs = self._inputs(tasks[name], results)
                if _holds(tasks[name].get("triggerPolicy", {}).get("condition"), inputs):
                    results[name] = self._launch(spec, name, inputs)
        return results

    def _inputs(self, task, results):
        given = task["inputs"]
        sources = {key: one["taskOutputArtifact"] for key, one in given.get("artifacts", {}).items()}
        return {
            "parameterValues": {
                key: one["runtimeValue"]["constant"] for key, one in given["parameters"].items()
            },
            "artifacts": {
                key: {"artifacts": [self.as_input(results[one["producerTask"]][one["outputArtifactKey"]])]}
                for key, one in sources.items()
            },
        }

    def _launch(self, spec, name, inputs):
        component = spec["components"][spec["root"]["dag"]["tasks"][name]["componentRef"]["name"]]
        [(kind, container)] = spec["deploymentSpec"]["executors"][component["executorLabel"]].items()
        assert kind == "container" and "lifecycle" not in container and container["command"][0] == "bertline"
        task = f"{name}-{next(_NUMBERS)}"
        pod = self.folder / "pods" / task
        pod.mkdir(parents=True)
        outputs = {
            key: {
                "name": str(next(_NUMBERS)),
                "uri": f"{self.root}/{task}/{key}",
                "type": one["artifactType"],
                "metadata": one.get("metadata", {}),
            }
            for key, one in component["outputDefinitions"]["artifacts"].items()
        }
        listed = {key: {"artifacts": [one]} for key, one in (outputs | self.extra_outputs(task)).items()}
        request = {
            "inputs": inputs,
            "outputs": {"artifacts": listed, "outputFile": str(pod / "out" / "reply.json")},
        }
        json_format.ParseDict(request, pipeline_spec_pb2.ExecutorInput())
        words = [
            word.replace("{{$}}", json.dumps(request)) for word in container["command"] + container["args"]
        ]

        self.download(pod, [one["artifacts"][0] for one in inputs["artifacts"].values()])
        process = Started(*words[1:], prepare=functools.partial(enter, pod, self.environment(pod))).wait()
        if process.returncode:
            return process
        reply = json_format.Parse(
            (pod / "out" / "reply.json").read_text(), pipeline_spec_pb2.ExecutorOutput()
        )
        for key, one in json_format.MessageToDict(reply)["artifacts"].items():
            [returned] = one["artifacts"]
            outputs[key]["uri"] = returned.get("uri", outputs[key]["uri"])
            outputs[key]["metadata"] = outputs[key]["metadata"] | returned.get("metadata", {})
        self.upload(pod, outputs.values())
        shutil.rmtree(pod)
        return outputs

    @property
    def root(self):
        return str(self.folder / "store")

    def path(self, artifact):
        return Path(artifact["uri"])

    def as_input(self, artifact):
        return copy.deepcopy(artifact)

    def extra_outputs(self, task):
        return {}

    def environment(self, pod):
        return {"CLOUD_ML_JOB_ID": "1"} | {
            key: os.environ[key] for key in ["STORAGE_EMULATOR_HOST"] if key in os.environ
        }

    def download(self, pod, artifacts):
        pass

    def upload(self, pod, artifacts):
        pass


class Kfp(Vertex):
    """Inputs with an empty schema, a log among the outputs, and files copied in and out of each pod."""

    root = "minio://mlpipeline/v2/artifacts"

    def path(self, artifact):
        assert artifact["uri"].startswith(self.root)
        return self.folder / "store" / artifact["uri"].removeprefix("minio://")

    def as_input(self, artifact):
        return super().as_input(artifact) | {"type": {"instanceSchema": ""}}

    def extra_outputs(self, task):
        log = {"uri": f"{self.root}/{task}/executor-logs", "type": {"schemaTitle": "system.Artifact"}}
        return {"executor-logs": log}

    def environment(self, pod):
        return {"KUBERNETES_SERVICE_HOST": "localhost", "BERTLINE_STAGING_ROOT": str(pod)}

    def download(self, pod, artifacts):
        for artifact in artifacts:
            _copy_files(self.path(artifact), _staged(pod, artifact))

    def upload(self, pod, artifacts):
        for artifact in artifacts:
            _copy_files(_staged(pod, artifact), self.path(artifact))


def _staged(pod, artifact):
    return pod / "minio" / artifact["uri"].removeprefix("minio://")


def _copy_files(source, target):
    """An object store has no empty folders."""
    for path in filter(Path.is_file, [source, *source.rglob("*")]):
        (target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / path.relative_to(source))


def _holds(condition, inputs):
    if not condition:
        return True
    key, name, number = _CONDITION.fullmatch(condition).groups()
    return inputs["artifacts"][key]["artifacts"][0]["metadata"][name] == float(number)
