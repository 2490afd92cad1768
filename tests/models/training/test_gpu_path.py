"""Tests of the GPU code path that run on a machine without a GPU."""

import collections
import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from tensorflow.python.framework import kernels, op_def_registry
from tensorflow.python.tools import saved_model_utils
from uv import find_uv_bin

from benchmarks.gpu import pack
from commands.doctor import agrees_with_cpu
from common.errors import RunFailed
from models import cuda
from models.export.saved_model import write_saved_model
from models.hardware import Hardware, detect_hardware
from models.settings import TrainingSettings
from models.tasks import TASKS
from models.toy_jobs import ToyJob
from models.training import loop
from models.training.batch_source import InMemoryBatches
from preprocessing.batching.packing import StaticShapes
from preprocessing.features import TEXT_COLUMNS
from preprocessing.tokenization.tokenizer import Tokenizer

DEFAULT_STRATEGY = tf.distribute.get_strategy()
BRANCHES_AND_LOOPS = {"While", "StatelessWhile", "If", "StatelessIf"}
# These ops only call other ops, and are lowered away before kernels are chosen.
CONTROL_FLOW_OPS = BRANCHES_AND_LOOPS | {"PartitionedCall", "StatefulPartitionedCall"}


def gpu(dtype=tf.bfloat16, xla=True, memory=2**34):
    return Hardware(DEFAULT_STRATEGY, dtype, xla, "1 GPU", gpu_memory=memory)


def placed_ops(graph, nodes, device="GPU"):
    """Yields each op that these nodes run, with the device that it would be placed on if there were a GPU."""
    functions = {function.signature.name: function for function in graph.library.function}
    for node in nodes:
        called = [value.func.name for value in node.attr.values() if value.func.name]
        node_device = "CPU" if "CPU" in node.device else device
        for name in called:
            inner = "XLA_GPU_JIT" if node.attr["_XlaMustCompile"].b else node_device
            yield from placed_ops(graph, functions[name].node_def, inner)
        if node.op not in CONTROL_FLOW_OPS:
            yield node, node_device


def has_kernel(node, device):
    defaults = {attribute.name: attribute.default_value for attribute in op_def_registry.get(node.op).attr}

    def allows(constraint):
        value = node.attr[constraint.name] if constraint.name in node.attr else defaults[constraint.name]
        return set(value.list.type or filter(None, [value.type])) <= set(constraint.allowed_values.list.type)

    return any(
        kernel.device_type in (device, "DEFAULT" if device == "GPU" else device)
        and all(map(allows, kernel.constraint))
        for kernel in kernels.get_registered_kernels_for_op(node.op).kernel
    )


def without_kernel(ops):
    return {
        (
            node.op,
            device,
            *(tf.as_dtype(attribute.type).name for attribute in node.attr.values() if attribute.type),
        )
        for node, device in ops
        if device != "CPU" and not has_kernel(node, device)
    }


@pytest.fixture(scope="module", autouse=True)
def xla_kernels():
    """XLA registers its kernels when it first compiles something."""
    tf.function(tf.square, jit_compile=True)(tf.constant(1.0))


@pytest.mark.long
@pytest.mark.parametrize("name", TASKS)
def test_each_op_of_a_training_step_has_a_gpu_kernel(name):
    toy_job = ToyJob.of(name, dropout=0.1)
    for dtype, xla in ((tf.bfloat16, True), (tf.float16, True), (tf.bfloat16, False), (tf.float16, False)):
        learner = toy_job.learner(gpu(dtype, xla))
        [shards] = learner.prepare(toy_job.split, np.arange(8), 1e-3, 0)
        graph = learner.step_function(shards).get_concrete_function().graph.as_graph_def()
        ops = list(placed_ops(graph, graph.node))
        assert {device for node, device in ops if node.op == "MatMul"} == {"XLA_GPU_JIT" if xla else "GPU"}
        assert not without_kernel(ops), (dtype, xla)
        # A branch or a loop would make the host wait for its condition.
        called = {node.op for function in graph.library.function for node in function.node_def}
        assert not (called | {node.op for node in graph.node}) & BRANCHES_AND_LOOPS


@pytest.mark.long
@pytest.mark.parametrize("name", TASKS)
def test_each_op_of_a_signature_has_a_gpu_kernel_or_is_placed_on_the_cpu(name, tmp_path):
    toy_job = ToyJob.of(name)
    task, split, tokenizer = toy_job.backbone.task, toy_job.split, Tokenizer(toy_job.layout.vocabulary)
    outputs = toy_job.learner(gpu(tf.float32, False)).outputs(split)
    metrics = task.objective.validate(outputs, split.targets)
    model = loop.Candidate(
        "", toy_job.weights, metrics | task.objective.fit_thresholds(outputs, split.targets, metrics)
    )
    inputs = TEXT_COLUMNS[: 1 + (name == "qa")]
    write_saved_model(
        str(tmp_path),
        toy_job.backbone,
        model,
        toy_job.layout,
        lambda texts: task.tokenize(tokenizer, texts.values()),
        inputs,
    )
    saved = saved_model_utils.get_meta_graph_def(str(tmp_path), "serve")
    calls = {
        output.name.partition(":")[0]
        for signature in saved.signature_def.values()
        for output in signature.outputs.values()
    }
    ops = list(placed_ops(saved.graph_def, [node for node in saved.graph_def.node if node.name in calls]))
    assert {device for node, device in ops if node.op == "BatchMatMulV2"} == {"GPU"}
    assert {device for node, device in ops if node.op == "FastWordpieceTokenizeWithOffsets"} == {"CPU"}
    assert not without_kernel(ops)
    assert tf.string not in {node.attr["element_dtype"].type for node, _ in ops if "TensorList" in node.op}


def test_the_graph_search_finds_an_op_without_a_gpu_kernel():
    graph = (
        tf.function(tf.strings.length)
        .get_concrete_function(tf.TensorSpec([], tf.string))
        .graph.as_graph_def()
    )
    assert ("StringLength", "GPU") in without_kernel(placed_ops(graph, graph.node))


@pytest.mark.parametrize("memory", [2**34, 1_800_000], ids=["whole batches", "micro-batches"])
def test_between_two_logged_steps_nothing_is_read_back(monkeypatch, memory):
    toy_job, events = ToyJob.of("classification"), []
    learner, tensor = toy_job.learner(gpu(tf.float32, memory=memory)), type(tf.constant(0))
    assert (len(learner.prepare(toy_job.split, np.arange(4), 0, 0)) > 1) == (memory < 2**34)

    def recorded(event, function):
        def call(*arguments, **options):
            events.append((event, threading.current_thread() is threading.main_thread()))
            return function(*arguments, **options)

        return call

    # Every conversion of a tensor to Python or NumPy ends in this method.
    monkeypatch.setattr(tensor, "_numpy", recorded("read", tensor._numpy))
    monkeypatch.setattr(loop, "_LOG_INTERVAL_SECONDS", 1e9)
    monkeypatch.setattr(loop, "_LOG_INTERVAL_STEPS", 25)
    for name in ("prepare", "update"):
        monkeypatch.setattr(learner, name, recorded(name, getattr(learner, name)))
    rows = np.arange(240) % 16
    data = toy_job.split._replace(rows=toy_job.split.rows.take(rows), targets=toy_job.split.targets[rows])
    attempt = loop.Attempt("", loop.Schedule(1, 1e-3, 1))
    loop.train(learner, InMemoryBatches(data, 4, seed=0), toy_job.split, attempt)

    reads, steps = collections.Counter(), 0
    for event, _ in events:
        steps += event == "update"
        reads[steps] += event == "read"
    assert [step for step, count in reads.items() if count and step] == [1, 25, 50, 60]
    assert len(attempt.losses) == 60 and ("prepare", True) not in events


@given(rows=st.integers(1, 256), width=st.sampled_from([64, 128, 512]), fraction=st.floats(0, 1))
def test_a_micro_batch_is_not_padded_back_to_the_full_batch(rows, width, fraction):
    used = max(round(rows * fraction), 1)
    lines = StaticShapes(rows, width).padded_height(used)
    assert used <= lines <= rows and (lines < 1.5 * used or lines * width <= 512)


def test_the_budget_for_activations_follows_the_device():
    bert_large = 335_000_000
    small, large = (gpu(memory=size * 2**30).activation_budget(bert_large) / 2**30 for size in (15, 79))
    assert 4 < small < 8 and 45 < large < 72


def test_a_gpu_that_tensorflow_cannot_use_stops_training(monkeypatch, tmp_path):
    if tf.config.get_visible_devices("GPU"):
        pytest.skip("TensorFlow can use this machine's GPU")
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(cuda, "_DEVICE_FILES", [str(tmp_path / "nvidia[0-9]*")])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(RunFailed, match=r"cannot use: (it cannot load libcud.*setup --cuda|the driver)"):
        detect_hardware(TrainingSettings(), 32)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert detect_hardware(TrainingSettings(), 32).devices == "CPU"


@pytest.mark.long
@pytest.mark.parametrize("name", ["classification", "embedding"])
def test_the_doctor_check_passes_in_float16_as_on_older_gpus(name):
    assert agrees_with_cpu(name, gpu(tf.float16))["agrees"]


@pytest.mark.long
def test_the_packed_step_gives_the_same_losses_in_jax(tmp_path):
    toy_job = ToyJob.of("classification", dropout=0.1)
    pack(toy_job.learner(gpu()), toy_job.split, {}, tmp_path / "tiny", steps=4, batch_size=8)
    # TensorFlow imports JAX wherever it finds it, so JAX gets an environment of its own.
    python = [
        find_uv_bin(),
        "run",
        "--isolated",
        "--no-project",
        "--python",
        sys.executable,
        "--with",
        "jax",
        "python",
    ]
    command = [*python, tmp_path / "gpu_timing.py", "--only", "xla", "--rounds", "1"]
    output = subprocess.check_output(command, text=True, cwd=tmp_path)
    assert "and in TensorFlow" in output and "tiny, xla:" in output
