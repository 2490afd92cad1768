"""The trained model inside the SavedModel's graph, from which each task builds its signatures."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np
import tensorflow as tf

from models.encoders.architecture import Architecture
from models.encoders.blocks import Weights
from models.encoders.forward import encode
from models.encoders.pooling import EncodeTokens, pool
from preprocessing.batching.packing import PackedBatch, batch_signature, pack_in_graph
from preprocessing.tokenization.sequences import Layout, Sequences, TokenizedTexts

type Texts = Mapping[str, tf.Tensor]
# Dense or ragged tensors, with a row for each text.
type Results = dict[str, Any]


class ServedBackbone(Protocol):
    """The part of an `EncoderBackbone` that serving needs."""

    @property
    def architecture(self) -> Architecture: ...
    @property
    def pooling(self) -> str: ...
    def chunk_rows(self) -> int: ...
    def embedding_width(self) -> int: ...
    def project(self, weights: Weights, pooled: tf.Tensor) -> tf.Tensor: ...
    def head_inputs(self, batch: PackedBatch, encode_tokens: EncodeTokens) -> tf.Tensor: ...
    def outputs(self, weights: Weights, features: tf.Tensor) -> tf.Tensor: ...


def on_cpu[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Returns `function` pinned to the CPU. On text, packing and decoding a GPU lacks kernels or speed."""

    def pinned(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with tf.device("CPU:0"):
            return function(*arguments, **options)

    return pinned


def any_device() -> Any:
    """Returns a scope where the server picks the device. Calls need it too, as ops inherit their device."""
    return tf.device(None)


def to_dense(results: Results) -> dict[str, tf.Tensor]:
    ragged = {name: value for name, value in results.items() if isinstance(value, tf.RaggedTensor)}
    return results | {name: value.to_tensor() for name, value in ragged.items()}


def to_numpy(outputs: Mapping[str, tf.Tensor]) -> dict[str, np.ndarray]:
    """Returns a signature's outputs as NumPy arrays, with bytes decoded to strings."""
    decode = np.vectorize(functools.cache(bytes.decode), otypes=[object])

    def to_array(values: tf.Tensor) -> Any:
        if values.dtype != tf.string:
            return values.numpy()
        # The class names repeat in every row and outnumber all other strings, so they are decoded once.
        if values.shape.rank == 2 and tf.reduce_all(values == values[:1]):
            return decode(values[:1].numpy()).repeat(len(values), axis=0)
        return decode(values.numpy())

    return {name: to_array(values) for name, values in outputs.items()}


class TensorOps:
    """Implements `decoders.ArrayOps`."""

    softmax, sigmoid = staticmethod(tf.nn.softmax), staticmethod(tf.sigmoid)

    def row_max(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(values, 1)

    def name_of_max(self, names: Sequence[str], values: tf.Tensor) -> tf.Tensor:
        return tf.gather(names, tf.argmax(values, 1))

    def in_each_row(self, constants: Sequence[Any], like: tf.Tensor) -> tf.Tensor:
        return tf.tile(tf.constant([constants]), [tf.shape(like)[0], 1])


class ServingGraph:
    """The tokenizer, encoder and head as TensorFlow ops. `validation` holds the fitted thresholds."""

    def __init__(
        self,
        backbone: ServedBackbone,
        weights: Weights,
        validation: Mapping[str, Any],
        layout: Layout,
        transform: Callable[[Texts], list[TokenizedTexts]],
        dtype: tf.DType = tf.float32,
    ) -> None:
        self.layout, self.validation, self._backbone, self._weights = layout, validation, backbone, weights
        self._dtype = dtype
        # As tf.functions, the tokenizer and the encoder are stored once, however many signatures call them.
        self._transform = tf.function(on_cpu(transform), autograph=False, reduce_retracing=True)
        self._encode = tf.function(
            lambda batch: encode(
                backbone.architecture, weights, batch, output_positions=batch.output_positions, dtype=dtype
            ),
            input_signature=[batch_signature()],
            autograph=False,
        )

    def for_task(self, backbone: ServedBackbone, validation: Mapping[str, Any]) -> Self:
        """Returns a graph with another task's head, which shares this one's tokenizer and encoder."""
        graph = copy.copy(self)
        graph._backbone, graph.validation = backbone, validation
        return graph

    def tokenize(self, texts: Texts) -> list[TokenizedTexts]:
        return list(self._transform(dict(texts)))

    def outputs(self, sequences: Sequences) -> tf.Tensor:
        """Returns the head's outputs at each output position, for at most one chunk of sequences."""
        batch = pack_in_graph(sequences.token_ids, sequences.segment_ids, sequences.output_positions)
        with any_device():
            features = self._backbone.head_inputs(batch, self._encode_tokens)
            return self._backbone.outputs(self._weights, features)

    def vectors(self, sequences: Sequences) -> tf.Tensor:
        """Returns the pooled, L2-normalized embedding of each sequence."""
        batch = pack_in_graph(sequences.token_ids, sequences.segment_ids)
        with any_device():
            pooled = pool(self._backbone.pooling, batch, self._encode_tokens)
            return tf.math.l2_normalize(self._backbone.project(self._weights, pooled), 1)

    def window_outputs(self, sequences: Sequences, reduce: Callable[..., Any] | None = None) -> tf.Tensor:
        """Returns `outputs` for any number of sequences, such as the windows of long texts.

        `reduce` shrinks each chunk's outputs, given them and their indices in `sequences.token_ids.values`.
        """
        token_ids, all_positions = sequences.token_ids, sequences.output_positions

        def run_chunk(rows: tf.Tensor) -> Sequence[tf.Tensor]:
            start, end = token_ids.row_splits[rows[0]], token_ids.row_splits[rows[-1] + 1]
            positions = None if all_positions is None else all_positions[start:end]
            chunk_ids, segment_ids = tf.gather(token_ids, rows), sequences.segment_ids[start:end]
            outputs = self.outputs(Sequences(chunk_ids, segment_ids, None, None, None, positions))
            return [reduce(outputs, start + tf.where(positions)[:, 0]) if reduce else outputs]

        return self._map_chunks(run_chunk, tf.range(token_ids.nrows(tf.int32)))[0]

    def embed(self, texts: Texts) -> Results:
        def embed_chunk(chunk: Texts) -> Results:
            vectors = self.vectors(self.layout.truncate(self.tokenize(chunk)))
            return {"embedding": tf.ensure_shape(vectors, [None, self._backbone.embedding_width()])}

        return self.in_chunks(embed_chunk, texts)

    def in_chunks(self, function: Callable[[Texts], Results], texts: Texts) -> Results:
        """Returns the results of `function` in input order, computed on chunks of texts of similar length.

        `function` must return no strings, since a GPU cannot hold the lists in which a loop collects them.
        """
        order = tf.argsort(tf.add_n([tf.strings.length(column) for column in texts.values()]))
        is_ragged: dict[str, bool] = {}

        def run_chunk(rows: tf.Tensor) -> Sequence[tf.Tensor]:
            chunk, tensors = {name: tf.gather(column, rows) for name, column in texts.items()}, []
            for name, value in function(chunk).items():
                is_ragged[name] = isinstance(value, tf.RaggedTensor)
                tensors += [value.values, value.row_lengths()] if is_ragged[name] else [value]
            return tensors

        tensors, inverse_order = iter(self._map_chunks(run_chunk, order)), tf.math.invert_permutation(order)
        results = {}
        for name, ragged in is_ragged.items():
            values = next(tensors)
            if ragged:
                values = tf.RaggedTensor.from_row_lengths(values, next(tensors), validate=False)
            results[name] = tf.gather(values, inverse_order)
        return results

    def _map_chunks(
        self, function: Callable[[tf.Tensor], Sequence[tf.Tensor]], rows: tf.Tensor
    ) -> list[tf.Tensor]:
        """Calls `function` on one chunk of `rows` at a time, and returns each result concatenated."""
        size, spec = self._backbone.chunk_rows(), tf.TensorSpec([None], tf.int32)
        traced = tf.function(on_cpu(function), autograph=False).get_concrete_function(spec)
        chunk_count = (tf.size(rows) + size - 1) // size

        @on_cpu
        def step(index: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[tf.Tensor, list[tf.TensorArray]]:
            chunk = rows[index * size : (index + 1) * size]
            with any_device():
                values = traced(chunk)
            return index + 1, [array.write(index, value) for array, value in zip(arrays, values, strict=True)]

        specs = [(output.dtype, output.shape.as_list()[1:]) for output in traced.structured_outputs]
        arrays = [
            tf.TensorArray(dtype, chunk_count, element_shape=[None, *shape], infer_shape=False)
            for dtype, shape in specs
        ]
        unfinished = on_cpu(lambda index, _: index < chunk_count)
        with any_device():
            _, arrays = tf.while_loop(unfinished, step, (0, arrays), parallel_iterations=1)
        return [
            tf.reshape(array.concat(), [-1, *shape]) for array, (_, shape) in zip(arrays, specs, strict=True)
        ]

    def _encode_tokens(self, batch: PackedBatch, output_positions: tf.Tensor | None = None) -> tf.Tensor:
        if output_positions is None:
            output_positions = tf.range(tf.size(batch.token_ids))
        return self._encode(batch._replace(output_positions=output_positions))
