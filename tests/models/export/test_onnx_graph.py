"""The ONNX export, against stored outputs of transformers."""

import numpy as np
import onnxruntime
import pytest

from models.export.onnx_graph import write_onnx
from models.inference.onnx_model import INPUTS
from tests.models.encoders.references import CHECKPOINTS, load_reference
from tests.models.export.toy_classifiers import portable_model


def run_onnx(model, inputs, folder, output="logits"):
    write_onnx(model, folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session.run([output], {name: inputs[name] for name in INPUTS})[0]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_masked_language_model_logits_match_transformers(tmp_path, name):
    checkpoint, reference = load_reference(name)
    logits = run_onnx(portable_model(checkpoint, "mlm", checkpoint.weights("words")), reference, tmp_path)
    np.testing.assert_allclose(logits[reference["attention_mask"] > 0], reference["logits"], atol=1e-4)


@pytest.mark.parametrize("pooling", ["cls", "mean", "max"])
def test_embeddings_are_normalized_and_ignore_padding(tmp_path, pooling):
    checkpoint, reference = load_reference("bert")
    sequences = np.split(reference["hidden"], reference["attention_mask"].sum(1).cumsum()[:-1])
    pooled = np.array(
        [tokens[0] if pooling == "cls" else getattr(tokens, pooling)(0) for tokens in sequences]
    )
    model = portable_model(checkpoint, "embedding", checkpoint.weights(), pooling)
    embeddings = run_onnx(model, reference, tmp_path, "embedding")
    np.testing.assert_allclose(embeddings, pooled / np.linalg.norm(pooled, axis=1, keepdims=True), atol=1e-5)
