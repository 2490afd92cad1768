"""PyTorch's side of the benchmarks. It runs in a separate environment, and does not import Bertline.

python peer.py COMMAND ENCODER_FOLDER INPUT.npz OUTPUT.npz
"""

import functools
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import transformers


def padded(model: Any, data: Mapping[str, np.ndarray], rows: np.ndarray) -> dict[str, Any]:
    """Returns the given rows as a batch for `model`, padded to the longest of them."""
    splits = data["row_splits"]

    def pad(values: np.ndarray) -> Any:
        pieces = [torch.from_numpy(values[splits[row] : splits[row + 1]]).long() for row in rows]
        return torch.nn.utils.rnn.pad_sequence(pieces, batch_first=True)

    token_ids = data["token_ids"]
    batch = {"input_ids": pad(token_ids), "attention_mask": pad(np.ones_like(token_ids))}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        batch["token_type_ids"] = pad(data["segment_ids"])
    return batch


def train(folder: str, data: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Trains one step for each line of row indices on standard input, and prints the seconds it took."""
    kind = str(data["kind"])
    # A checkpoint may be stored in half precision, or have a head for another number of labels.
    model = getattr(transformers, f"AutoModel{kind}").from_pretrained(
        folder, num_labels=int(data["width"]), dtype=torch.float32, ignore_mismatched_sizes=True
    )
    step = make_update_step(model.train(), 5e-5, str(data["precision"]))

    def loss(batch: dict[str, Any]) -> Any:
        zeros = 0 * batch["input_ids"]
        if kind == "ForQuestionAnswering":
            return model(**batch, start_positions=zeros[:, 0], end_positions=zeros[:, 0]).loss
        return model(**batch, labels=zeros[:, 0] if "Sequence" in kind else zeros).loss

    def bi_encoder_loss(pair: list[dict[str, Any]]) -> Any:
        first, second = ((model(**half)[0] * half["attention_mask"][..., None]).mean(1) for half in pair)
        return torch.nn.functional.cross_entropy(first @ second.T, torch.arange(len(first)))

    for line in sys.stdin:
        rows = np.array(line.split(), int)
        batch: Any = (
            padded(model, data, rows) if kind else [padded(model, data, 2 * rows + side) for side in (0, 1)]
        )
        started = time.perf_counter()
        step(functools.partial(loss if kind else bi_encoder_loss, batch))
        print(time.perf_counter() - started, flush=True)
    return {}


def make_update_step(
    model: Any, rate: float, precision: str, steps: int = 0
) -> Callable[[Callable[[], Any]], None]:
    """Returns a bare training step like transformers' Trainer's. `steps` adds linear warm-up and decay."""
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = steps and transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    def step(loss: Callable[[], Any]) -> None:
        with torch.autocast(model.device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            value = loss()
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()

    return step


def reference(folder: str, data: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Returns each non-padding token's output, and the gradients of the outputs' dot product with `probe`."""
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32).eval()
    # Each row runs alone, so that no padding can affect the reference.
    rows = np.arange(len(data["row_splits"]) - 1)[:, None]

    def run() -> Any:
        return torch.cat([model(**padded(model, data, row)).last_hidden_state[0] for row in rows])

    outputs = run()
    (outputs * torch.from_numpy(data["probe"])).sum().backward()
    gradients = {
        name: weight.grad.numpy() for name, weight in model.named_parameters() if weight.grad is not None
    }
    # The same arithmetic in another order shows how much of a difference is float32's rounding.
    model.set_attn_implementation("eager")
    with torch.no_grad():
        rounding = (run() - outputs).abs().max()
    return {"outputs": outputs.detach().numpy(), "rounding": rounding.numpy(), **gradients}


def masked_lm_probabilities(folder: str, data: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Returns the masked-LM head's probabilities for each token of the first row."""
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder, dtype=torch.float32).eval()
    if model.config.model_type == "albert":
        # Its file has a second, empty copy of the trained bias, and transformers then leaves the two untied.
        model.predictions.decoder.bias = model.predictions.bias
    return {"probabilities": model(**padded(model, data, np.arange(1))).logits[0].softmax(1).detach().numpy()}


def generate(folder: str, data: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Writes a masked language model of `model_type`, with random weights and the default sizes."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(str(data["model_type"]), initializer_range=0.03)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return {}


@torch.no_grad()
def answer(folder: str, data: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Answers as transformers' SQuAD example does: 384-token windows, 128 overlap, answers of 30 at most."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, answers = transformers.AutoModelForQuestionAnswering.from_pretrained(folder).eval(), []
    options = {
        "max_length": 384,
        "stride": 128,
        "truncation": "only_second",
        "return_overflowing_tokens": True,
    }
    for question, context in zip(data["questions"].tolist(), data["contexts"].tolist(), strict=True):
        found = []
        for window in tokenizer(question.strip(), context, **options).encodings:
            outputs, inside = (
                model(torch.tensor([window.ids])),
                np.flatnonzero(np.equal(window.sequence_ids, 1)),
            )
            scores = (outputs.start_logits[0, inside, None] + outputs.end_logits[0, inside]).numpy()
            scores[~np.triu(np.tri(len(inside), k=29, dtype=bool))] = -np.inf
            first, last = inside[list(np.unravel_index(scores.argmax(), scores.shape))]
            found.append((scores.max(), context[window.offsets[first][0] : window.offsets[last][1]]))
        answers.append(max(found)[1])
    return {"answers": answers}


@torch.no_grad()
def exported(folder: str, data: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Loads a folder from `bertline export`, checks that no weight is missing, and returns its outputs."""
    kind = getattr(transformers, f"AutoModel{data['kind']}")
    model, loading = kind.from_pretrained(folder, trust_remote_code=True, output_loading_info=True)
    missing = [name for name in loading["missing_keys"] if "pooler" not in name]
    assert not missing and not loading["unexpected_keys"], loading
    if hasattr(model.config, "auto_map"):
        try:
            kind.from_pretrained(folder, trust_remote_code=False)
        except RuntimeError:
            pass
        else:
            raise AssertionError("Without its own code, the folder loaded with a random head.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    batch = tokenizer(*data["texts"].tolist(), padding=True, truncation=True, return_tensors="pt")
    outputs = model.eval()(**batch)
    values = (
        torch.stack([outputs.start_logits, outputs.end_logits], 2) if "end_logits" in outputs else outputs[0]
    )
    return {"outputs": values.numpy(), **{name: ids.numpy() for name, ids in batch.items()}}


def to_onnx(folder: str, data: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Writes the bare encoder to `path`, with the plain attention that ONNX Runtime's optimizer knows."""
    model = transformers.AutoModel.from_pretrained(
        folder, attn_implementation="eager", add_pooling_layer=False
    )

    class Bare(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
            positions = torch.arange(input_ids.shape[1])[None]
            hidden = self.model.embeddings(input_ids, token_type_ids, positions)
            return self.model.encoder(hidden, (1.0 - attention_mask[:, None, None].float()) * -1e4)[0]

    names = ["input_ids", "attention_mask", "token_type_ids"]
    example = tuple(torch.ones(2, 5, dtype=torch.long) for _ in names)
    axes = {name: {0: "batch", 1: "tokens"} for name in names}
    torch.onnx.export(
        Bare().eval(),
        example,
        str(data["path"]),
        input_names=names,
        dynamic_axes=axes,
        opset_version=14,
        dynamo=False,
    )
    return {}


if __name__ == "__main__":
    command, encoder, source, destination = sys.argv[1:]
    commands = {
        function.__name__: function
        for function in (
            train,
            reference,
            masked_lm_probabilities,
            generate,
            answer,
            exported,
            to_onnx,
        )
    }
    np.savez(destination, **commands[command](encoder, dict(np.load(source))))
