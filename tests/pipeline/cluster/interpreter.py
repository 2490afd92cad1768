"""Runs a compiled spec without a cluster. Each task is a process that receives its ExecutorInput.

The Kfp class follows kubeflow/pipelines 2.17 (`v2/driver`, `v2/component/launcher_v2.go`, `argocompiler`).
Vertex's backend is closed source, so that class follows what TFX's entry point and its tests expect.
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
_IDS = itertools.count(1)


def load_spec(path):
    document = next(yaml.safe_load_all(Path(path).read_text()))
    return document.get("pipelineSpec", document)


def enter_pod(folder, environment):
    os.chdir(folder)
    os.environ.update(environment)


class Vertex:
    """Sends typed inputs, and lets every step read and write artifacts in place."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def run(self, spec):
        """Returns each task that ran, with its outputs, or with its process if it failed."""
        tasks, results = spec["root"]["dag"]["tasks"], {}
        dependencies = {name: task.get("dependentTasks", []) for name, task in tasks.items()}
        for name in graphlib.TopologicalSorter(dependencies).static_order():
            # Argo's `depends` requires success, so tasks after a skipped or failed one do not run.
            if all(isinstance(results.get(dependency), dict) for dependency in dependencies[name]):
                inputs = self._inputs(tasks[name], results)
                if _condition_holds(tasks[name].get("triggerPolicy", {}).get("condition"), inputs):
                    results[name] = self._launch(spec, name, inputs)
        return results

    def _inputs(self, task, results):
        declared = task["inputs"]
        sources = {key: source["taskOutputArtifact"] for key, source in declared.get("artifacts", {}).items()}
        return {
            "parameterValues": {
                key: source["runtimeValue"]["constant"] for key, source in declared["parameters"].items()
            },
            "artifacts": {
                key: {
                    "artifacts": [self.as_input(results[source["producerTask"]][source["outputArtifactKey"]])]
                }
                for key, source in sources.items()
            },
        }

    def _launch(self, spec, name, inputs):
        component = spec["components"][spec["root"]["dag"]["tasks"][name]["componentRef"]["name"]]
        [(kind, container)] = spec["deploymentSpec"]["executors"][component["executorLabel"]].items()
        assert kind == "container" and "lifecycle" not in container and container["command"][0] == "bertline"
        task = f"{name}-{next(_IDS)}"
        pod = self.folder / "pods" / task
        pod.mkdir(parents=True)
        outputs = {
            key: {
                "name": str(next(_IDS)),
                "uri": f"{self.root}/{task}/{key}",
                "type": definition["artifactType"],
                "metadata": definition.get("metadata", {}),
            }
            for key, definition in component["outputDefinitions"]["artifacts"].items()
        }
        output_lists = {
            key: {"artifacts": [artifact]} for key, artifact in (outputs | self.extra_outputs(task)).items()
        }
        request = {
            "inputs": inputs,
            "outputs": {"artifacts": output_lists, "outputFile": str(pod / "out" / "reply.json")},
        }
        json_format.ParseDict(request, pipeline_spec_pb2.ExecutorInput())
        command = [
            argument.replace("{{$}}", json.dumps(request))
            for argument in container["command"] + container["args"]
        ]

        self.download(pod, [artifact_list["artifacts"][0] for artifact_list in inputs["artifacts"].values()])
        process = Started(
            *command[1:], prepare=functools.partial(enter_pod, pod, self.environment(pod))
        ).wait()
        if process.returncode:
            return process
        reply = json_format.Parse(
            (pod / "out" / "reply.json").read_text(), pipeline_spec_pb2.ExecutorOutput()
        )
        for key, artifact_list in json_format.MessageToDict(reply)["artifacts"].items():
            [returned] = artifact_list["artifacts"]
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
    """Sends inputs with an empty schema, adds a log output, and copies files in and out of each pod."""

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
    """Copies files only, because an object store has no empty folders."""
    for path in filter(Path.is_file, [source, *source.rglob("*")]):
        (target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / path.relative_to(source))


def _condition_holds(condition, inputs):
    if not condition:
        return True
    key, name, number = _CONDITION.fullmatch(condition).groups()
    return inputs["artifacts"][key]["artifacts"][0]["metadata"][name] == float(number)
