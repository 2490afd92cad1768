"""Each encoder family, against stored outputs of transformers."""

import numpy as np
import pytest

from models.encoders.blocks import Dropout
from models.encoders.families import FAMILIES, layer_number
from models.encoders.forward import encode
from models.tasks import TASKS
from preprocessing.batching.packing import TokenRows
from tests.models.encoders.references import CHECKPOINTS, load_reference


def test_every_family_has_a_reference():
    assert {load_reference(name)[0].config["model_type"] for name in CHECKPOINTS} == set(FAMILIES)


@pytest.mark.parametrize("dropout", [None, Dropout(None)], ids=["inference", "training"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_hidden_states_and_masked_language_model_logits_match_transformers(name, dropout):
    checkpoint, reference = load_reference(name)
    architecture, weights = checkpoint.architecture, checkpoint.weights("words")
    is_real = reference["attention_mask"] > 0
    token_ids, segment_ids = reference["input_ids"][is_real], reference["token_type_ids"][is_real]
    batch = TokenRows.from_lengths(token_ids, segment_ids, is_real.sum(1)).pack(np.arange(len(is_real)))
    hidden = encode(architecture, weights, batch, dropout=dropout)[: len(token_ids)]
    np.testing.assert_allclose(hidden, reference["hidden"], atol=1e-5)
    logits = TASKS["mlm"]({}).objective.outputs(architecture, weights, hidden, None)
    np.testing.assert_allclose(logits, reference["logits"], atol=1e-4)


def test_only_the_encoder_s_layers_have_a_layer_number():
    names = ["11/inner/kernel", "0/outer_norm/bias", "words", "projection/kernel", "head/0/kernel"]
    assert list(map(layer_number, names)) == [11, 0, None, None, None]
