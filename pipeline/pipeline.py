"""The TFX graph. Every orchestrator runs the same one."""

import os
from collections.abc import Callable

from ml_metadata.proto.metadata_store_pb2 import ConnectionConfig
from tfx.components import ExampleValidator, SchemaGen, StatisticsGen, Trainer
from tfx.dsl.components.base.base_component import BaseComponent
from tfx.orchestration.pipeline import Pipeline
from tfx.proto import trainer_pb2

from components import pusher
from components.data_gate import DataGate
from components.evaluator import Evaluator
from components.example_gen import ExampleGen
from components.live_model import LiveModel
from components.predict import Predict, predict_config
from components.profile import Profile
from components.transform import Transform
from evaluation.settings import GateSettings
from models.settings import ModelSettings, TrainingSettings
from pipeline.inputs import Inputs
from pipeline.settings import Settings
from preprocessing.settings import DataSettings

type Steps = list[BaseComponent]


def create_pipeline(
    settings: Settings,
    inputs: Inputs,
    run: str,
    *,
    name: str = "bertline",
    root: str | None = None,
    wrap_steps: Callable[[Callable[[], Steps]], Steps] = lambda steps: steps(),
) -> Pipeline:
    """Returns the pipeline. With `wrap_steps`, an orchestrator can add steps or make these conditional."""
    return Pipeline(
        pipeline_name=name,
        pipeline_root=root or os.path.join(settings.out, "pipeline"),
        components=wrap_steps(lambda: _create_steps(settings, inputs, run)),
        metadata_connection_config=ConnectionConfig(
            sqlite={"filename_uri": os.path.join(settings.out, "metadata.sqlite")}
        ),
        beam_pipeline_args=settings.beam_options(),
        enable_cache=True,
    )


def _create_steps(settings: Settings, inputs: Inputs, run: str) -> Steps:
    """Returns the steps. Each gets only the settings and digests it uses, so that caching skips the rest."""
    data, gate = settings.section(DataSettings).model_dump_json(), settings.section(GateSettings)
    training = settings.with_teacher_version(inputs.teacher)

    live_model = LiveModel(out=settings.out, digest=inputs.live).with_id("live-model")
    live = live_model.outputs["model"]
    example_gen = ExampleGen(
        settings=data, task=settings.task, digest=inputs.data, split_by=inputs.split_by
    ).with_id("example-gen")
    examples = example_gen.outputs["examples"]
    statistics = StatisticsGen(examples).with_id("statistics-gen")
    schema = SchemaGen(statistics.outputs["statistics"], exclude_splits=["validation", "test"]).with_id(
        "schema-gen"
    )
    validator = ExampleValidator(statistics.outputs["statistics"], schema.outputs["schema"]).with_id(
        "example-validator"
    )
    profile = Profile(
        examples=examples,
        settings=training.section(ModelSettings).model_dump_json(),
        digest=inputs.encoder,
        encoder=inputs.encoder_name,
        limits=settings.preset_limits().model_dump_json(),
    ).with_id("profile")
    data_gate = DataGate(
        examples=examples,
        anomalies=validator.outputs["anomalies"],
        profile=profile.outputs["profile"],
        live=live,
        data_settings=data,
        gate_settings=gate.model_dump_json(),
    ).with_id("data-gate")

    transform = Transform(examples, schema.outputs["schema"], profile.outputs["profile"]).with_id("transform")
    # This only orders the steps. As an input, it would rerun Transform and Trainer for each new live version.
    transform.add_upstream_node(data_gate)
    trainer = Trainer(
        run_fn="components.trainer.run_fn",
        examples=transform.outputs["transformed_examples"],
        transform_graph=transform.outputs["transform_graph"],
        hyperparameters=profile.outputs["profile"],
        base_model=live if settings.warm_start else None,
        eval_args=trainer_pb2.EvalArgs(splits=["validation"]),
        custom_config={
            "settings": training.section(TrainingSettings).model_dump(),
            "checkpoints": os.path.join(settings.out, "checkpoints"),
        },
    ).with_id("trainer")
    model = trainer.outputs["model"]

    predict = Predict(
        examples=examples,
        model=model,
        live=live,
        data_settings=data,
        config=predict_config(gate),
        digest=inputs.must_pass,
    ).with_id("predict")
    evaluator = Evaluator(
        gate,
        examples=predict.outputs["scores"],
        model=model,
        baseline_model=live,
        raw_examples=examples,
        findings=data_gate.outputs["findings"],
    ).with_id("evaluator")
    push_step = pusher.Pusher(
        {
            "out": settings.out,
            "settings": settings.recorded(),
            "digest": inputs.everything,
            "live": inputs.live,
            "run": run,
        },
        model=model,
        model_blessing=evaluator.outputs["blessing"],
        onnx_model=predict.outputs["onnx_model"],
    ).with_id("pusher")

    for step in (statistics, transform):
        step.with_beam_pipeline_args(settings.multiprocessing_options(inputs.data_bytes))
    checks = [statistics, schema, validator, profile, data_gate]
    return [example_gen, live_model, *checks, transform, trainer, predict, evaluator, push_step]
