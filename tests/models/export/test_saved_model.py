"""Named tasks, which one SavedModel can serve together."""

import numpy as np
import tensorflow as tf

from models.encoders.checkpoint import open_checkpoint
from models.export.saved_model import TrainedTask, write_tasks
from models.inference import predictor
from models.settings import TrainingSettings
from models.tasks import TASKS
from models.tasks.head import is_head
from models.training.job import Job
from preprocessing.tokenization.sequences import Layout
from preprocessing.tokenization.tokenizer import Tokenizer
from tests.toys import messages


def test_one_saved_model_serves_two_named_heads(encoder, tmp_path):
    checkpoint, (texts, topics) = open_checkpoint(str(encoder)), zip(*messages(90), strict=True)
    layout, tokenizer = Layout(checkpoint.vocabulary, 16), Tokenizer(checkpoint.vocabulary)
    # Both heads have layers of the same names, so only the tasks' names keep their weights apart.
    labels = {"topic": topics, "urgency": ["high" if topic == "bug" else "low" for topic in topics]}

    def transform(columns):
        return [tokenizer.tokenize(columns["text"])]

    tasks, weights, expected = {}, {}, {}
    for name, column in labels.items():
        task = TASKS["classification"](dict.fromkeys(column, 1), name=name)
        split = task.objective.examples(layout, transform({"text": tf.constant(texts)}), column)
        job = Job.of(checkpoint, task, 16, [split, split], TrainingSettings(freeze_encoder=True))
        best = job.run(None).best
        assert all(key.startswith(f"head/{name}/") for key in best.weights if is_head(key))
        tasks[name], weights = TrainedTask(job.backbone, best.validation), weights | best.weights
        predictions = task.head.predictions(best.outputs, best.validation)
        expected |= {f"{name}_{key}": values for key, values in predictions.items()}

    write_tasks(str(tmp_path), tasks, weights, layout, transform, ["text"])
    served = predictor.predict(str(tmp_path), {"text": texts})
    assert served.keys() == expected.keys()
    for name, column in labels.items():
        assert np.mean(served[f"{name}_label"] == column) > 0.9
        key = f"{name}_probabilities"
        np.testing.assert_allclose(served[key], expected[key], atol=1e-4)
