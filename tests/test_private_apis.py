"""The private and undocumented parts of TFX, Beam, gRPC and TensorFlow that Bertline relies on.

After an upgrade, a failure here shows what changed upstream. Each test names the code that depends on it.
"""

import argparse
import inspect
import json
import shutil
import sys

import apache_beam as beam
import pytest
import tensorflow as tf
import tensorflow_model_analysis as tfma
import tensorflow_transform.beam as tft_beam
from absl import flags, logging
from apache_beam.io.tfrecordio import _TFRecordUtil
from apache_beam.runners.portability.fn_api_runner import FnApiRunner, worker_handlers
from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer
from grpc import _server as grpc_server
from ml_metadata import metadata_store
from tensorflow.python.client import device_lib
from tensorflow.python.framework import op_def_registry
from tensorflow.python.tools import saved_model_utils
from tensorflow_text.python.ops.sentencepiece_tokenizer import gen_sentencepiece_tokenizer
from tensorflow_transform import DatasetMetadata
from tfx import components, types
from tfx.components.evaluator import constants
from tfx.components.pusher import executor as pusher
from tfx.components.util import examples_utils
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact
from tfx.dsl.component.experimental.decorators import component
from tfx.dsl.components.base.base_beam_executor import BaseBeamExecutor
from tfx.dsl.experimental.conditionals.conditional import Cond
from tfx.orchestration.kubeflow.v2 import kubeflow_v2_dag_runner as kubeflow
from tfx.orchestration.kubeflow.v2.container import kubeflow_v2_run_executor
from tfx.orchestration.metadata import sqlite_metadata_connection_config
from tfx.orchestration.pipeline import Pipeline
from tfx.types import artifact_utils, standard_artifacts
from tfx.types.standard_artifacts import Examples, Model

from components import artifacts
from components.beam_map import beam_args_of
from components.evaluator import Evaluator
from components.transform import Transform
from evaluation.settings import GateSettings
from pipeline.beam.settings import BeamSettings, hide_arguments_from_tfx, listen_on_loopback_only
from pipeline.kubeflow import step
from pipeline.kubeflow.survey_and_summary import Survey
from pipeline.local.runner import _StepwiseRunner
from preprocessing.transform import SavedTransform


@pytest.fixture
def requested_addresses(monkeypatch):
    """The addresses that gRPC's servers ask for. Whatever they ask for, they are bound to localhost."""
    addresses, bind = [], grpc_server._Server.add_insecure_port

    def record(server, address):
        addresses.append(address)
        return bind(server, "localhost:0")

    monkeypatch.setattr(grpc_server._Server, "add_insecure_port", record)
    return addresses


def test_beams_servers_are_bound_through_the_patched_grpc_method(requested_addresses):
    """For `listen_on_loopback_only`."""
    listen_on_loopback_only()
    worker_handlers.GrpcServer(None, None, None).close()
    assert set(requested_addresses) == {"localhost:0"}


def test_beams_worker_pool_starts_in_this_process(requested_addresses):
    """For commands/worker_pool.py."""
    address, server = BeamFnExternalWorkerPoolServicer.start(port=0)
    server.stop(None).wait()
    assert requested_addresses == ["localhost:0"]
    assert address.startswith("localhost:")


def test_beam_finds_the_local_runner_by_its_module_path():
    """For `BeamSettings.beam_options`."""
    assert isinstance(beam.Pipeline(argv=BeamSettings().beam_options()).runner, FnApiRunner)


def test_beam_reads_tfrecords_outside_a_pipeline(tmp_path):
    """For `read_tfrecord`."""
    with tf.io.TFRecordWriter(str(tmp_path / "records")) as writer:
        writer.write(b"record")
    with open(tmp_path / "records", "rb") as file:
        assert [_TFRecordUtil.read_record(file) for _ in range(2)] == [b"record", None]
        file.seek(1)
        with pytest.raises(ValueError):
            _TFRecordUtil.read_record(file)


class BeamExecutor(BaseBeamExecutor):
    def __init__(self):
        super().__init__(self.Context(beam_pipeline_args=BeamSettings().beam_options()))

    def Do(self, input_dict, output_dict, exec_properties):
        pass


def test_a_beam_executor_parses_the_arguments_of_the_process(monkeypatch):
    """For `hide_arguments_from_tfx`, which can be deleted once the first call stops raising."""
    monkeypatch.setattr(sys, "argv", ["bertline", "--verbosity=high"])
    with pytest.raises(flags.IllegalFlagValueError):
        BeamExecutor()
    hide_arguments_from_tfx()
    BeamExecutor()


def test_a_components_beam_pipeline_keeps_its_private_list_of_options(monkeypatch):
    """For `beam_args_of`."""
    monkeypatch.setattr(sys, "argv", ["bertline"])
    assert set(BeamSettings().beam_options()) <= set(beam_args_of(BeamExecutor()._make_beam_pipeline()))


@component
def First(model: OutputArtifact[Model]):
    pass


@component
def Second(model: InputArtifact[Model], copy: OutputArtifact[Model]):
    pass


def run_stepwise(folder, run_id):
    """Runs First and Second, and returns the metadata store and each step's count of executions so far."""
    first, connection = First(), sqlite_metadata_connection_config(str(folder / "metadata.db"))
    steps = [first, Second(model=first.outputs["model"])]
    store, executions = metadata_store.MetadataStore(connection), {}

    def run_step(name, launch):
        launch()
        executions[name] = len(store.get_executions())

    pipeline = Pipeline("bertline", str(folder / "artifacts"), connection, steps, enable_cache=True)
    _StepwiseRunner(run_id, run_step).run(pipeline)
    return store, executions


def test_the_local_runner_can_run_one_step_at_a_time_under_one_run_id(tmp_path):
    """For `_StepwiseRunner`, and for the names of the contexts that `_Lineage` looks up."""
    store, executions = run_stepwise(tmp_path, "monday")
    assert executions == {"First": 1, "Second": 2}
    assert [context.name for context in store.get_contexts_by_type("pipeline_run")] == ["monday"]
    assert store.get_context_by_type_and_name("node", "bertline.Second")


def test_the_cache_ignores_executions_whose_files_are_gone(tmp_path):
    """For `_Lineage.prune`."""
    run_stepwise(tmp_path, "monday")
    shutil.rmtree(tmp_path / "artifacts" / "Second")
    store, _ = run_stepwise(tmp_path, "tuesday")
    *_, first, second = sorted(store.get_executions(), key=lambda execution: execution.id)
    assert (first.last_known_state, second.last_known_state) == (first.CACHED, second.COMPLETE)


class GreetingExecutor(BaseBeamExecutor):
    def Do(self, input_dict, output_dict, exec_properties):
        output_dict["report"][0].set_string_custom_property("greeting", exec_properties["greeting"])
        output_dict["metrics"][0].set_string_custom_property("options", self._beam_pipeline_args[0])


def test_the_kubeflow_entry_point_runs_an_executor_from_parsed_arguments(tmp_path, monkeypatch):
    """For `_call_tfx_entry_point`, and the artifact types that pipeline/kubeflow/step.py substitutes."""
    monkeypatch.setattr(sys, "argv", ["bertline"])
    monkeypatch.setattr(logging, "set_verbosity", lambda level: None)
    outputs = {
        name: {"artifacts": [{"name": name, "uri": str(tmp_path), "type": {"schemaTitle": kind}}]}
        for name, kind in (("report", "tfx.File"), ("metrics", "tfx.Metrics"))
    }
    request = {
        "inputs": {"parameterValues": {"greeting": "hello"}},
        "outputs": {"artifacts": outputs, "outputFile": str(tmp_path / "reply.json")},
    }
    arguments = argparse.Namespace(
        executor_class_path=f"{__name__}.GreetingExecutor",
        json_serialized_invocation_args=json.dumps(request),
        json_serialized_inputs_spec_args=json.dumps(
            {"parameters": {"greeting": {"parameterType": "STRING"}}}
        ),
    )
    kubeflow_v2_run_executor.main((arguments, ["--sdk_container_image=none"]))
    reply = json.loads((tmp_path / "reply.json").read_text())["artifacts"]
    assert reply["report"]["artifacts"][0]["metadata"]["greeting"] == "hello"
    assert reply["report"]["artifacts"][0]["uri"] == str(tmp_path)
    assert reply["metrics"]["artifacts"][0]["metadata"]["options"] == "--sdk_container_image=none"


def test_the_kubeflow_compiler_passes_the_conditions_artifact_to_each_step(tmp_path):
    """For `_SURVEY_INPUT` in pipeline/kubeflow/step.py, and the experimental `Cond` in spec.py."""
    survey = Survey(settings="{}").with_id("survey")
    with Cond(survey.outputs["survey"].future()[0].custom_property("new") == 1):
        first = First()
    config = kubeflow.KubeflowV2DagRunnerConfig(default_image="bertline:1", use_pipeline_spec_2_1=True)
    runner = kubeflow.KubeflowV2DagRunner(config)
    job = runner.run(Pipeline("bertline", str(tmp_path), components=[survey, first]), write_out=False)
    assert step._SURVEY_INPUT in job["pipelineSpec"]["root"]["dag"]["tasks"]["First"]["inputs"]["artifacts"]


def test_the_pushers_executor_marks_its_output():
    """For `_mark_output` in components/pusher.py."""
    pushed = standard_artifacts.PushedModel()
    pusher.Executor()._MarkNotPushed(pushed)
    assert pushed.get_int_custom_property("pushed") == 0 and pushed.has_custom_property("pushed")
    pusher.Executor()._MarkPushed(pushed, "serving/3", "3")
    assert pushed.get_int_custom_property("pushed") == 1
    assert pushed.get_string_custom_property("pushed_destination") == "serving/3"
    assert pushed.get_string_custom_property("pushed_version") == "3"


@pytest.mark.parametrize("blessed", [False, True])
def test_the_pusher_reads_the_blessing_from_a_property(blessed):
    """For components/evaluator.py, which writes the blessing itself."""
    blessing = standard_artifacts.ModelBlessing()
    blessing.set_int_custom_property(constants.ARTIFACT_PROPERTY_BLESSED_KEY, int(blessed))
    assert pusher.Executor().CheckBlessing({"model_blessing": [blessing]}) == blessed


def test_the_skipped_constructors_set_no_attributes_of_their_own():
    """For our Transform and Evaluator, which do not call the constructors of TFX's."""
    examples, model = types.Channel(Examples), types.Channel(Model)
    schema, profile = (
        types.Channel(standard_artifacts.Schema),
        types.Channel(standard_artifacts.HyperParameters),
    )
    stock_transform = components.Transform(examples, schema, preprocessing_fn="module.function")
    assert vars(Transform(examples, schema, profile)).keys() == vars(stock_transform).keys()
    findings = types.Channel(standard_artifacts.ExampleAnomalies)
    evaluator = Evaluator(
        GateSettings(), examples=examples, model=model, findings=findings, raw_examples=examples
    )
    assert vars(evaluator).keys() == vars(components.Evaluator(examples, model)).keys()


def test_tfx_finds_examples_where_and_as_we_write_them():
    """For components/artifacts.py."""
    examples = Examples()
    examples.uri = "examples"
    artifacts.set_examples_properties(examples, ["train"])
    assert artifact_utils.get_split_uri([examples], "train") == artifacts.split_folder("examples", "train")
    assert examples_utils.get_payload_format_string(examples) == "FORMAT_TF_EXAMPLE"
    assert examples_utils.get_file_format(examples) == examples_utils.get_file_format(Examples())


def test_tfma_reads_predictions_from_features_without_running_the_model():
    """For `_eval_config` in components/evaluator.py."""
    spec = tfma.ModelSpec(model_type="materialized_prediction", prediction_key="score")
    config = tfma.EvalConfig(model_specs=[spec])
    model = tfma.default_eval_shared_model("no-such-folder", eval_config=config)
    stages = [extractor.stage_name for extractor in tfma.default_extractors(model, config)]
    assert "ExtractMaterializedPredictions" in stages
    assert "ExtractPredictions" not in stages


def test_transform_saves_its_graph_as_a_function_of_the_raw_features(tmp_path):
    """For `SavedTransform`."""

    def preprocessing_fn(inputs):
        return {"text_ids": tf.cast(tf.strings.length(inputs["text"]), tf.int64), "row": inputs["row"]}

    specs = {"text": tf.io.FixedLenFeature([1], tf.string), "row": tf.io.FixedLenFeature([1], tf.int64)}
    with (
        tft_beam.Context(str(tmp_path / "scratch"), force_tf_compat_v1=False),
        beam.Pipeline(argv=BeamSettings().beam_options()) as pipeline,
    ):
        dataset = (
            pipeline | beam.Create([{"text": ["a"], "row": [0]}]),
            DatasetMetadata.from_feature_spec(specs),
        )
        _ = dataset | tft_beam.AnalyzeDataset(preprocessing_fn) | tft_beam.WriteTransformFn(str(tmp_path))
    [tokens] = SavedTransform(str(tmp_path))({"text": tf.constant(["four"])})
    assert tokens.ids.numpy().tolist() == [[4]]


def test_the_raw_sentencepiece_ops_take_the_arguments_that_we_pass():
    """For `_sentencepiece_splitter`, which passes the second op's arguments by position."""
    create = inspect.signature(gen_sentencepiece_tokenizer.sentencepiece_op)
    assert {"model", "shared_name"} <= create.parameters.keys()
    tokenize = inspect.signature(gen_sentencepiece_tokenizer.sentencepiece_tokenize_with_offsets_op)
    expected = ["sp_handle", "input", "nbest_size", "alpha", "add_bos", "add_eos", "reverse", "out_type"]
    assert list(tokenize.parameters)[:8] == expected


def test_tensorflow_lists_a_saved_graph_and_the_ops_that_it_knows(tmp_path):
    """For models/export/serving_check.py."""
    tf.saved_model.save(tf.Module(), str(tmp_path))
    nodes = saved_model_utils.get_meta_graph_def(str(tmp_path), "serve").graph_def.node
    assert "Const" in {node.op for node in nodes}
    assert op_def_registry.get("Const") and not op_def_registry.get("NoSuchOp")


def test_tensorflow_reports_each_devices_memory_limit():
    """For `_gpu_memory` in models/hardware.py."""
    limits = {device.device_type: device.memory_limit for device in device_lib.list_local_devices()}
    assert limits["CPU"] > 0
