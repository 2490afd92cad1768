"""Each family and format, against a computation that shares no code with the encoder."""

import json
import re
import shutil

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

from common.errors import InputError
from models.encoders.checkpoint import open_checkpoint
from models.encoders.forward import encode
from preprocessing.batching.packing import TokenRows
from tests.cli import run
from tests.toys import CONFIG, VOCABULARY, toy_weights, write_encoder

IDS, SEGMENTS = np.array([2, 5, 9, 3, 7, 11, 3]), np.array([0, 0, 0, 0, 1, 1, 1])


def google_name(name):
    name = re.sub(r"layer\.(\d)", r"layer_\1", name).replace("_embeddings.weight", "_embeddings")
    name = (
        name.replace("Norm.weight", "Norm.gamma")
        .replace("Norm.bias", "Norm.beta")
        .replace(".weight", ".kernel")
    )
    return "bert/" + name.replace(".", "/")


def by_hand(weights, heads=2, layers=(0, 1), first_position=0, segments=SEGMENTS, projection=None):
    """In NumPy, from weights under Google's names."""

    def linear(name, values):
        return values @ weights[f"bert/{name}/kernel"] + weights[f"bert/{name}/bias"]

    def norm(name, values):
        standard = (values - values.mean(1, keepdims=True)) / np.sqrt(values.var(1, keepdims=True) + 1e-12)
        return standard * weights[f"bert/{name}/LayerNorm/gamma"] + weights[f"bert/{name}/LayerNorm/beta"]

    rows = {"word": IDS, "position": first_position + np.arange(len(IDS)), "token_type": segments}
    hidden = sum(
        weights[f"bert/embeddings/{name}_embeddings"][ids] for name, ids in rows.items() if ids is not None
    )
    hidden = norm("embeddings", hidden.astype(float))
    hidden = hidden if projection is None else hidden @ projection.T
    for layer in (f"encoder/layer_{number}" for number in layers):
        parts = (
            np.split(linear(f"{layer}/attention/self/{one}", hidden), heads, 1)
            for one in ("query", "key", "value")
        )
        context = [
            scipy.special.softmax(q @ k.T / np.sqrt(q.shape[1]), 1) @ v
            for q, k, v in zip(*parts, strict=True)
        ]
        hidden = norm(
            f"{layer}/attention/output",
            hidden + linear(f"{layer}/attention/output/dense", np.hstack(context)),
        )
        inner = linear(f"{layer}/intermediate/dense", hidden)
        hidden = norm(
            f"{layer}/output", hidden + linear(f"{layer}/output/dense", inner * scipy.special.ndtr(inner))
        )
    return hidden


def as_google(weights):
    return {
        google_name(name): value.T if google_name(name).endswith("kernel") else value
        for name, value in weights.items()
    }


def computed(name):
    checkpoint = open_checkpoint(str(name))
    batch = TokenRows.from_lengths(IDS, SEGMENTS, np.array([len(IDS)])).pack(np.arange(1))
    return encode(checkpoint.architecture, checkpoint.weights(), batch)[: len(IDS)]


def renamed(weights, prefix, *changes):
    for old, new in changes:
        weights = {re.sub(old, new, name): value for name, value in weights.items()}
    return {prefix + name: value for name, value in weights.items() if "DROP" not in name}


def narrowed(module):
    weights = {
        name: value[..., :8].copy() if "embeddings" in name else value
        for name, value in toy_weights().items()
    }
    projection = np.random.default_rng(0).normal(0, 0.3, (32, 8)).astype("f")
    return weights, {f"{module}.weight": projection, f"{module}.bias": np.zeros(32, "f")}, projection


def test_distilbert(tmp_path):
    stored = renamed(
        toy_weights(),
        "distilbert.",
        *[("^encoder", "transformer"), (r"self\.(.)\w+", r"\1_lin"), ("token_type", "DROP")],
        *[("attention.output.dense", "attention.out_lin"), ("attention.output.LayerNorm", "sa_layer_norm")],
        *[
            ("intermediate.dense", "ffn.lin1"),
            ("output.dense", "ffn.lin2"),
            ("output.LayerNorm", "output_layer_norm"),
        ],
    )
    write_encoder(tmp_path, stored, model_type="distilbert", n_layers=2, n_heads=2, dim=32, hidden_dim=48)
    np.testing.assert_allclose(
        computed(tmp_path), by_hand(as_google(toy_weights()), segments=None), atol=1e-5
    )


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta"])
def test_roberta(tmp_path, family):
    write_encoder(tmp_path, renamed(toy_weights(), "roberta."), model_type=family, pad_token_id=1)
    assert open_checkpoint(str(tmp_path)).architecture.positions == 62
    np.testing.assert_allclose(
        computed(tmp_path), by_hand(as_google(toy_weights()), first_position=2), atol=1e-5
    )


def test_electra(tmp_path):
    weights, more, projection = narrowed("embeddings_project")
    write_encoder(tmp_path, renamed(weights | more, "electra."), model_type="electra", embedding_size=8)
    np.testing.assert_allclose(
        computed(tmp_path), by_hand(as_google(weights), projection=projection), atol=1e-5
    )
    write_encoder(tmp_path, model_type="electra", embedding_size=32)
    np.testing.assert_allclose(computed(tmp_path), by_hand(as_google(toy_weights())), atol=1e-5)


def test_albert(tmp_path):
    weights, more, projection = narrowed("encoder.embedding_hidden_mapping_in")
    stored = renamed(
        weights | more,
        "albert.",
        *[(r"layer\.1", "DROP"), (r"layer\.0", "albert_layer_groups.0.albert_layers.0")],
        *[(r"attention\.(self|output)", "attention"), ("intermediate.dense", "ffn")],
        *[("output.dense", "ffn_output"), ("output.LayerNorm", "full_layer_layer_norm")],
    )
    write_encoder(tmp_path, stored, model_type="albert", embedding_size=8, num_hidden_layers=3)
    expected = by_hand(as_google(weights), layers=(0, 0, 0), projection=projection)
    np.testing.assert_allclose(computed(tmp_path), expected, atol=1e-5)


def write_google(folder, step, weights):
    # As training leaves it, with the optimizer's state.
    stored = as_google(weights) | {
        "global_step": np.int64(step),
        "bert/embeddings/word_embeddings/adam_m": np.ones(3),
    }
    prefix = str(folder / f"model.ckpt-{step}")
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(stored),
        shape_and_slices=[""] * len(stored),
        tensors=list(stored.values()),
    )


def test_google_s_format_with_any_names_takes_the_last_step(tmp_path):
    for step, seed in ((9000, 1), (10000, 0)):
        write_google(tmp_path, step, toy_weights(seed))
    (tmp_path / "SMALL_config.json").write_text(
        json.dumps({k: v for k, v in CONFIG.items() if k != "model_type"})
    )
    with pytest.raises(
        InputError, match=r"needs one vocabulary beside model\.ckpt-10000\.index, and has none"
    ):
        open_checkpoint(str(tmp_path))
    (tmp_path / "BERT.wordpiece").write_text("\r\n".join(VOCABULARY))
    np.testing.assert_allclose(computed(tmp_path), by_hand(as_google(toy_weights())), atol=1e-5)
    np.testing.assert_allclose(
        computed(tmp_path / "model.ckpt-9000"), by_hand(as_google(toy_weights(1))), atol=1e-5
    )
    (tmp_path / "model.ckpt-10000.data-00000-of-00001").unlink()
    with pytest.raises(InputError, match="damaged or incomplete"):
        computed(tmp_path)


def test_the_public_toy_in_google_s_format(public_data):
    folder = public_data / "tf1-tiny-checkpoint"
    reader = tf.train.load_checkpoint(str(folder / "bert_model.ckpt"))
    weights = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    np.testing.assert_allclose(computed(folder), by_hand(weights, heads=4), atol=1e-4)
    head = open_checkpoint(str(folder)).weights("words")
    np.testing.assert_array_equal(head["head/next/kernel"], weights["cls/seq_relationship/output_weights"].T)
    np.testing.assert_array_equal(head["head/words/bias"], weights["cls/predictions/output_bias"])


@pytest.mark.long
def test_malay_from_google_s_format_through_pretraining_to_a_classifier(public_data, tmp_path):
    """BERT-Bahasa's vocabulary and config, at a toy's size and with generated weights."""
    malaya, encoder = public_data / "malaya", tmp_path / "bert-bahasa"
    encoder.mkdir()
    shutil.copy(malaya / "BERT.wordpiece", encoder)
    sizes = {key: CONFIG[key] for key in CONFIG if key not in ("model_type", "vocab_size")}
    (encoder / "BASE_config.json").write_text(
        json.dumps(json.loads((malaya / "BASE_config.json").read_text()) | sizes)
    )
    words = np.random.default_rng(0).normal(0, 0.1, (32000, 32)).astype("f")
    write_google(encoder, 1000000, toy_weights() | {"embeddings.word_embeddings.weight": words})
    data = ["--data", malaya / "sentiment-data-v2.csv", "--set", "learning_rate=3e-3"]

    direct = run(*data, "--encoder", encoder, "--out", tmp_path / "direct", "--epochs", 3)
    assert direct["metrics"]["accuracy"] > 0.65
    run(*data, "--encoder", encoder, "--out", tmp_path / "adapted", "--task", "mlm", "--epochs", 1, "--force")
    adapted = run(*data, "--encoder", tmp_path / "adapted", "--out", tmp_path / "after", "--epochs", 3)
    assert adapted["metrics"]["accuracy"] > 0.65 and "trained on them" not in " ".join(adapted["reasons"])
