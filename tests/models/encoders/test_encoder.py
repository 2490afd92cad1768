import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from common.errors import InputError
from models.encoders.blocks import Dropout, attend
from models.encoders.checkpoint import open_checkpoint
from models.encoders.forward import encode
from models.encoders.pooling import pool, pool_apart
from preprocessing.batching.packing import StaticShapes, TokenRows, pack_in_graph
from tests.toys import CONFIG, VOCABULARY, toy_weights, write_encoder

LENGTHS = np.array([17, 2, 5, 9, 3, 17, 4])


@pytest.fixture(scope="module")
def rows():
    token_ids = np.random.default_rng(0).integers(len(VOCABULARY), size=LENGTHS.sum())
    segment_ids = np.concatenate([np.arange(length) >= length // 2 for length in LENGTHS]).astype(int)
    return TokenRows.from_lengths(token_ids, segment_ids, LENGTHS)


def textbook_bert(weights, token_ids, segment_ids):
    """One row in float64, straight from the paper and under the checkpoint's own names."""

    def linear(name, values):
        return values @ tf.transpose(weights[f"{name}.weight"]) + weights[f"{name}.bias"]

    def norm(name, values):
        mean, variance = tf.nn.moments(values, [1], keepdims=True)
        return (values - mean) / tf.sqrt(variance + 1e-12) * weights[f"{name}.weight"] + weights[
            f"{name}.bias"
        ]

    tables = {"word": token_ids, "token_type": segment_ids, "position": np.arange(len(token_ids))}
    hidden = sum(
        tf.gather(weights[f"embeddings.{name}_embeddings.weight"], ids) for name, ids in tables.items()
    )
    hidden = norm("embeddings.LayerNorm", hidden)
    for layer in (f"encoder.layer.{number}" for number in range(CONFIG["num_hidden_layers"])):
        parts = (
            tf.split(linear(f"{layer}.attention.self.{part}", hidden), 2, 1)
            for part in ("query", "key", "value")
        )
        heads = [
            tf.nn.softmax(query @ tf.transpose(key) / 4) @ value
            for query, key, value in zip(*parts, strict=True)
        ]
        update = linear(f"{layer}.attention.output.dense", tf.concat(heads, 1))
        hidden = norm(f"{layer}.attention.output.LayerNorm", hidden + update)
        update = linear(f"{layer}.output.dense", tf.nn.gelu(linear(f"{layer}.intermediate.dense", hidden)))
        hidden = norm(f"{layer}.output.LayerNorm", hidden + update)
    return hidden


def in_graph(rows):
    return pack_in_graph(tf.RaggedTensor.from_row_splits(rows.token_ids, rows.row_splits), rows.segment_ids)


LAYOUTS = {
    "shared lines": lambda rows: rows.pack(np.arange(len(rows))),
    "static shapes": lambda rows: rows.pack(np.arange(len(rows)), StaticShapes(rows=9, width=24)),
    "serving": in_graph,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_outputs_and_gradients_are_those_of_each_row_alone(encoder, rows, layout):
    checkpoint, tokens = open_checkpoint(str(encoder)), LENGTHS.sum()
    probe = np.random.default_rng(1).normal(size=(tokens, CONFIG["hidden_size"]))
    theirs = {name: tf.Variable(value, dtype=tf.float64) for name, value in toy_weights().items()}
    ours = {name: tf.Variable(value) for name, value in checkpoint.weights().items()}
    with tf.GradientTape(persistent=True) as tape:
        alone = (rows.take(np.array([row])) for row in range(len(rows)))
        expected = tf.concat([textbook_bert(theirs, row.token_ids, row.segment_ids) for row in alone], 0)
        outputs = encode(checkpoint.architecture, ours, LAYOUTS[layout](rows), dropout=Dropout(None))[:tokens]
        losses = tf.reduce_sum(expected * probe), tf.reduce_sum(outputs * probe)
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    expected, gradients = tape.gradient(losses[0], theirs), tape.gradient(losses[1], ours)
    for name, sources, _ in checkpoint.layout():
        gradient = np.concatenate([tf.convert_to_tensor(expected[source]) for source in sources])
        gradient = gradient.T if name.endswith("kernel") else gradient
        np.testing.assert_allclose(tf.convert_to_tensor(gradients[name]), gradient, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("kind", ["cls", "mean", "max"])
def test_pooling_ignores_filler(encoder, rows, kind):
    checkpoint, batch = open_checkpoint(str(encoder)), LAYOUTS["static shapes"](rows)
    weights = checkpoint.weights()
    pooled = pool(kind, batch, functools.partial(encode, checkpoint.architecture, weights))
    hidden = encode(checkpoint.architecture, weights, batch).numpy()
    assert np.isfinite(pooled).all()
    for row in range(len(rows)):
        own = hidden[batch.rows == row]
        expected = own[0] if kind == "cls" else getattr(np, kind)(own, axis=0)
        np.testing.assert_allclose(pooled[row], expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["cls", "mean"])
def test_texts_that_are_read_apart_do_not_see_each_other(encoder, rows, kind):
    checkpoint = open_checkpoint(str(encoder))
    encode_tokens = functools.partial(encode, checkpoint.architecture, checkpoint.weights())
    first, second = pool_apart(kind, LAYOUTS["static shapes"](rows), encode_tokens)
    lengths = np.column_stack([LENGTHS // 2, LENGTHS - LENGTHS // 2]).ravel()
    split_pair = TokenRows.from_lengths(rows.token_ids, 0 * rows.segment_ids, lengths)
    alone = tf.math.l2_normalize(pool(kind, split_pair.pack(np.arange(len(split_pair))), encode_tokens), 1)
    np.testing.assert_allclose(
        [first[: len(rows)], second[: len(rows)]], [alone[::2], alone[1::2]], atol=1e-5
    )


def test_dropout_is_seeded_unbiased_and_fresh_at_each_use():
    ones, seed = tf.ones([301, 333]), tf.constant([1, 2], tf.int64)
    dropout = Dropout(seed)
    first, second = dropout(ones, 0.1).numpy(), dropout(ones, 0.1).numpy()
    assert np.mean(first == 0) == pytest.approx(0.1, abs=0.006)
    assert first.mean() == pytest.approx(1, abs=0.006)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(0.01, abs=0.003)
    np.testing.assert_array_equal(first, Dropout(seed)(ones, 0.1))


def test_masks_from_one_draw_are_as_unlike_as_fresh_ones():
    masks = np.array(list(Dropout(tf.constant([1, 2], tf.int64)).masks([400, 384], tf.float32, 0.1, 12)))
    dropped = (masks == 0).reshape(12, -1).astype(float)
    together = dropped @ dropped.T / dropped.shape[1]
    np.testing.assert_allclose(together, np.where(np.eye(12), 0.1016, 0.0103), atol=0.003)


def test_attention_s_gradient_under_dropout_is_that_of_its_formula():
    random = np.random.default_rng(0)
    query, key, value, probe = (tf.constant(random.normal(size=(2, 3, 5, 4)), tf.float32) for _ in range(4))
    penalty, kept = (tf.constant(random.choice(both, (2, 3, 5, 5)), tf.float32) for both in ([0, -9], [0, 2]))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(parts := [query, key, value])
        plain = (tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / 2 + penalty) * kept) @ value
        ours = attend(parts, penalty, kept)
    np.testing.assert_allclose(*(tape.gradient(one, parts, probe) for one in (ours, plain)), atol=1e-5)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=40))
@settings(max_examples=40)
def test_rows_that_share_a_line_in_the_graph_never_overlap(lengths):
    ids = np.zeros(sum(lengths), np.int32)
    batch = in_graph(TokenRows.from_lengths(ids, ids, lengths))
    grid, slots = batch.grid.numpy(), batch.slots.numpy()
    assert grid.ravel()[slots].tolist() == list(range(len(ids))) and (grid >= 0).sum() == len(ids)
    assert len(set(zip(batch.rows.numpy(), slots // grid.shape[1], strict=True))) == len(lengths)
    assert len(grid) <= len(lengths) and grid.shape[1] == max(lengths)


def test_old_names_half_precision_heads_and_shards_are_read(tmp_path, encoder):
    def old_name(name):
        return "bert." + name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        )

    stored = [(old_name(name), value.astype(np.float16)) for name, value in toy_weights().items()]
    folder = write_encoder(tmp_path, dict(stored[:9]) | {"cls.predictions.bias": np.zeros(3)})
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    save_file(dict(stored[9:]), folder / "model-00002-of-00002.safetensors")
    weights = open_checkpoint(str(folder)).weights()
    for name, value in open_checkpoint(str(encoder)).weights().items():
        assert weights[name].dtype == np.float32
        np.testing.assert_allclose(weights[name], value, atol=2e-3)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (
            {"model_type": "gpt2"},
            "gpt2 model.*families are: bert, distilbert, electra, albert, roberta, xlm-roberta",
        ),
        ({"hidden_act": "swish"}, "hidden_act to 'swish'"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"num_hidden_layers": 3}, "lacks the weight encoder.layer.2"),
        ({"num_hidden_layers": 1}, "does not use: encoder.layer.1"),
        ({"intermediate_size": 50}, "shape of encoder.layer.0.intermediate"),
        ({"vocab_size": 10}, "embeds only 10"),
    ],
)
def test_a_checkpoint_that_would_be_computed_wrongly_is_refused(tmp_path, config, cause):
    with pytest.raises(InputError, match=cause):
        open_checkpoint(str(write_encoder(tmp_path, **config))).weights()


def test_the_digest_follows_the_weights_and_not_the_path(tmp_path, encoder):
    assert open_checkpoint(str(write_encoder(tmp_path))).digest() == open_checkpoint(str(encoder)).digest()
    assert (
        open_checkpoint(str(write_encoder(tmp_path, toy_weights(seed=1)))).digest()
        != open_checkpoint(str(encoder)).digest()
    )
