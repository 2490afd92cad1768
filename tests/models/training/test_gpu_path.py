"""What can be shown of the GPU's path on a machine that has none."""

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
from models.export.saved_model import export
from models.hardware import Hardware, detect_hardware
from models.settings import TrainingSettings
from models.tasks import TASKS
from models.toy_jobs import ToyJob
from models.training import loop
from preprocessing.batching.packing import StaticShapes
from preprocessing.features import TEXTS
from preprocessing.tokenization.tokenizer import Tokenizer

ALONE = tf.distribute.get_strategy()
# These only call or steer other ops, and are gone before kernels are chosen.
STRUCTURE = {"PartitionedCall", "StatefulPartitionedCall", "While", "StatelessWhile", "If", "StatelessIf"}


def gpu(dtype=tf.bfloat16, xla=True, memory=2**34):
    return Hardware(ALONE, dtype, xla, "1 GPU", gpu_memory=memory)


def reached(graph, nodes, place="GPU"):
    """Yields each op that these nodes run, with the kind of device that it gets where there is a GPU."""
    functions = {function.signature.name: function for function in graph.library.function}
    for node in nodes:
        called = [value.func.name for value in node.attr.values() if value.func.name]
        own = "CPU" if "CPU" in node.device else place
        for name in called:
            inner = "XLA_GPU_JIT" if node.attr["_XlaMustCompile"].b else own
            yield from reached(graph, functions[name].node_def, inner)
        if node.op not in STRUCTURE:
            yield node, own


def has_kernel(node, device):
    defaults = {one.name: one.default_value for one in op_def_registry.get(node.op).attr}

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
        (node.op, place, *(tf.as_dtype(one.type).name for one in node.attr.values() if one.type))
        for node, place in ops
        if place != "CPU" and not has_kernel(node, place)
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
        ops = list(reached(graph, graph.node))
        assert {place for node, place in ops if node.op == "MatMul"} == {"XLA_GPU_JIT" if xla else "GPU"}
        assert not without_kernel(ops), (dtype, xla)
        # A branch or a loop would make the host wait for its condition.
        called = {node.op for function in graph.library.function for node in function.node_def}
        assert not (called | {node.op for node in graph.node}) & {
            "If",
            "StatelessIf",
            "While",
            "StatelessWhile",
        }


@pytest.mark.long
@pytest.mark.parametrize("name", TASKS)
def test_each_op_of_a_signature_has_a_gpu_kernel_or_is_placed_on_the_cpu(name, tmp_path):
    toy_job = ToyJob.of(name)
    task, split, tokenizer = toy_job.backbone.task, toy_job.split, Tokenizer(toy_job.layout.vocabulary)
    outputs = toy_job.learner(gpu(tf.float32, False)).outputs(split)
    figures = task.validate(outputs, split.targets)
    model = loop.Candidate(
        "", toy_job.weights, figures | task.fit_thresholds(outputs, split.targets, figures)
    )
    inputs = TEXTS[: 1 + (name == "qa")]
    export(
        str(tmp_path),
        toy_job.backbone,
        model,
        toy_job.layout,
        lambda texts: task.pieces(tokenizer, texts.values()),
        inputs,
    )
    saved = saved_model_utils.get_meta_graph_def(str(tmp_path), "serve")
    calls = {
        output.name.partition(":")[0]
        for one in saved.signature_def.values()
        for output in one.outputs.values()
    }
    ops = list(reached(saved.graph_def, [node for node in saved.graph_def.node if node.name in calls]))
    assert {place for node, place in ops if node.op == "BatchMatMulV2"} == {"GPU"}
    assert {place for node, place in ops if node.op == "FastWordpieceTokenizeWithOffsets"} == {"CPU"}
    assert not without_kernel(ops)
    assert tf.string not in {node.attr["element_dtype"].type for node, _ in ops if "TensorList" in node.op}


def test_the_walk_finds_an_op_that_has_no_gpu_kernel():
    graph = (
        tf.function(tf.strings.length)
        .get_concrete_function(tf.TensorSpec([], tf.string))
        .graph.as_graph_def()
    )
    assert ("StringLength", "GPU") in without_kernel(reached(graph, graph.node))


@pytest.mark.parametrize("memory", [2**34, 1_800_000], ids=["whole batches", "batches in parts"])
def test_between_two_logged_steps_nothing_is_read_back(monkeypatch, memory):
    toy_job, events = ToyJob.of("classification"), []
    learner, tensor = toy_job.learner(gpu(tf.float32, memory=memory)), type(tf.constant(0))
    assert (len(learner.prepare(toy_job.split, np.arange(4), 0, 0)) > 1) == (memory < 2**34)

    def noted(event, function):
        def call(*arguments, **options):
            events.append((event, threading.current_thread() is threading.main_thread()))
            return function(*arguments, **options)

        return call

    # Every conversion of a tensor to Python or NumPy ends in this method.
    monkeypatch.setattr(tensor, "_numpy", noted("read", tensor._numpy))
    monkeypatch.setattr(loop, "_LOGGED_SECONDS", 1e9)
    monkeypatch.setattr(loop, "_LOGGED_STEPS", 25)
    for name in ("prepare", "update"):
        monkeypatch.setattr(learner, name, noted(name, getattr(learner, name)))
    rows = np.arange(240) % 16
    data = toy_job.split._replace(rows=toy_job.split.rows.take(rows), targets=toy_job.split.targets[rows])
    attempt = loop.Attempt("", loop.Schedule(1, 1e-3, 1))
    loop.train(learner, data, toy_job.split, attempt, TrainingSettings(batch_size=4))

    reads, steps = collections.Counter(), 0
    for event, _ in events:
        steps += event == "update"
        reads[steps] += event == "read"
    assert [step for step, count in reads.items() if count and step] == [1, 25, 50, 60]
    assert len(attempt.losses) == 60 and ("prepare", True) not in events


@given(rows=st.integers(1, 256), width=st.sampled_from([64, 128, 512]), share=st.floats(0, 1))
def test_a_part_of_a_batch_is_not_filled_back_up(rows, width, share):
    used = max(round(rows * share), 1)
    lines = StaticShapes(rows, width).lines_for(used)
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
def test_doctor_s_check_passes_in_float16_as_on_older_gpus(name):
    assert agrees_with_cpu(name, gpu(tf.float16))["agrees"]


@pytest.mark.long
def test_the_packed_step_gives_tensorflow_s_losses_through_jax(tmp_path):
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
    shown = subprocess.check_output(command, text=True, cwd=tmp_path)
    assert "and in TensorFlow" in shown and "tiny, xla:" in shown
