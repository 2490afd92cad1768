"""The trained model inside the export's graph, from which each task builds its signatures."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from models.encoders.blocks import Weights
from models.encoders.forward import encode
from models.encoders.pooling import pool
from preprocessing.batching.packing import PackedBatch, batch_signature, pack_in_graph
from preprocessing.tokenization.sequences import Layout, Pieces, Sequences

if TYPE_CHECKING:
    from models.training.backbones import EncoderBackbone

# Sequences go through the encoder in chunks, so that a call's size does not set its memory.
_MOST_CHUNK_ROWS = 32

type Texts = Mapping[str, tf.Tensor]
# Tensors or ragged tensors, with a row for each text.
type Results = dict[str, Any]


def on_cpu[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Text, packing and decoding belong on the CPU. A GPU lacks kernels for them, and gains nothing."""

    def placed(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with tf.device("CPU:0"):
            return function(*arguments, **options)

    return placed


def any_device() -> Any:
    """Leaves the choice to the server. Ops inherit the device of their call, so calls need this too."""
    return tf.device(None)


def to_dense(results: Results) -> dict[str, tf.Tensor]:
    return {
        name: one.to_tensor() if isinstance(one, tf.RaggedTensor) else one for name, one in results.items()
    }


def decoded(outputs: Mapping[str, tf.Tensor]) -> dict[str, np.ndarray]:
    decode = np.vectorize(functools.cache(bytes.decode), otypes=[object])

    def strings(values: tf.Tensor) -> np.ndarray:
        # The classes' names are the same in every row, and far more than all other outputs.
        if values.shape.rank == 2 and tf.reduce_all(values == values[:1]):
            return decode(values[:1].numpy()).repeat(len(values), axis=0)
        return decode(values.numpy())

    return {name: strings(one) if one.dtype == tf.string else one.numpy() for name, one in outputs.items()}


class ServingGraph:
    def __init__(
        self,
        backbone: EncoderBackbone,
        weights: Weights,
        validation: Mapping[str, Any],
        layout: Layout,
        transform: Callable[[Texts], list[Pieces]],
        dtype: tf.DType = tf.float32,
    ) -> None:
        self.layout, self.validation, self._body, self._weights = layout, validation, backbone, weights
        self._chunk_rows = max(min(backbone.task.chunk_tokens // backbone.max_length, _MOST_CHUNK_ROWS), 1)
        # As functions, the tokenizer and the encoder are stored once, however many signatures call them.
        self._transform = tf.function(on_cpu(transform), autograph=False, reduce_retracing=True)
        self._encode = tf.function(
            lambda batch: encode(
                backbone.architecture, weights, batch, output_positions=batch.output_positions, dtype=dtype
            ),
            input_signature=[batch_signature()],
            autograph=False,
        )

    def pieces(self, texts: Texts) -> list[Pieces]:
        return self._transform(dict(texts))

    def outputs(self, sequences: Sequences) -> tf.Tensor:
        """The head's output for each unit, given one sequence for each row of a chunk."""
        batch = pack_in_graph(sequences.token_ids, sequences.segment_ids, sequences.output_positions)
        with any_device():
            features = self._body.task.features(self._body.pooling, batch, self._encode_tokens)
            return self._body.outputs(self._weights, features)

    def vectors(self, sequences: Sequences) -> tf.Tensor:
        batch = pack_in_graph(sequences.token_ids, sequences.segment_ids)
        with any_device():
            return tf.math.l2_normalize(pool(self._body.pooling, batch, self._encode_tokens), 1)

    def window_outputs(self, sequences: Sequences, reduce: Callable[..., Any] | None = None) -> tf.Tensor:
        """The same for any number of sequences. `reduce` shrinks each chunk's outputs, given its units."""
        token_ids = sequences.token_ids

        def chunk(rows: tf.Tensor) -> Sequence[tf.Tensor]:
            first, end = token_ids.row_splits[rows[0]], token_ids.row_splits[rows[-1] + 1]
            output_positions = (
                None if sequences.output_positions is None else sequences.output_positions[first:end]
            )
            part = Sequences(
                tf.gather(token_ids, rows),
                sequences.segment_ids[first:end],
                None,
                None,
                None,
                output_positions,
            )
            outputs = self.outputs(part)
            return [reduce(outputs, first + tf.where(output_positions)[:, 0]) if reduce else outputs]

        return self._each_chunk(chunk, tf.range(token_ids.nrows(tf.int32)))[0]

    def embed(self, texts: Texts) -> Results:
        def chunk(own: Texts) -> Results:
            vectors = self.vectors(self.layout.cut(self.pieces(own)))
            return {"embedding": tf.ensure_shape(vectors, [None, self._body.architecture.width])}

        return self.in_chunks(chunk, texts)

    def in_chunks(self, function: Callable[[Texts], Results], texts: Texts) -> Results:
        """Applies `function` to one chunk of rows at a time, grouping texts of like length.

        It must return no strings, since a GPU cannot hold the lists in which a loop collects them.
        """
        order = tf.argsort(tf.add_n([tf.strings.length(column) for column in texts.values()]))
        ragged: dict[str, bool] = {}

        def chunk(rows: tf.Tensor) -> Sequence[tf.Tensor]:
            flat = []
            for name, value in function(
                {name: tf.gather(column, rows) for name, column in texts.items()}
            ).items():
                ragged[name] = isinstance(value, tf.RaggedTensor)
                flat += [value.values, value.row_lengths()] if ragged[name] else [value]
            return flat

        parts, back = iter(self._each_chunk(chunk, order)), tf.math.invert_permutation(order)
        return {
            name: tf.gather(
                tf.RaggedTensor.from_row_lengths(next(parts), next(parts), validate=False)
                if uneven
                else next(parts),
                back,
            )
            for name, uneven in ragged.items()
        }

    def _each_chunk(
        self, function: Callable[[tf.Tensor], Sequence[tf.Tensor]], rows: tf.Tensor
    ) -> list[tf.Tensor]:
        size = self._chunk_rows
        traced = tf.function(on_cpu(function), autograph=False).get_concrete_function(
            tf.TensorSpec([None], tf.int32)
        )
        chunks = (tf.size(rows) + size - 1) // size

        @on_cpu
        def step(index: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[tf.Tensor, list[tf.TensorArray]]:
            own = rows[index * size : (index + 1) * size]
            with any_device():
                values = traced(own)
            return index + 1, [array.write(index, value) for array, value in zip(arrays, values, strict=True)]

        shapes = [(one.dtype, one.shape.as_list()[1:]) for one in traced.structured_outputs]
        arrays = [
            tf.TensorArray(dtype, chunks, element_shape=[None, *shape], infer_shape=False)
            for dtype, shape in shapes
        ]
        unfinished = on_cpu(lambda index, _: index < chunks)
        with any_device():
            _, arrays = tf.while_loop(unfinished, step, (0, arrays), parallel_iterations=1)
        return [
            tf.reshape(array.concat(), [-1, *shape]) for array, (_, shape) in zip(arrays, shapes, strict=True)
        ]

    def _encode_tokens(self, batch: PackedBatch, output_positions: tf.Tensor | None = None) -> tf.Tensor:
        every = tf.range(tf.size(batch.token_ids))
        return self._encode(
            batch._replace(output_positions=every if output_positions is None else output_positions)
        )
