"""Shared by the benchmarks: the examples' data, and calls to the peer, a PyTorch reference process."""

import argparse
import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.processes import measure, peer_command
from models.encoders.checkpoint import open_checkpoint
from models.preparation import PreparedDataset, text_columns
from models.settings import FAST_ENCODER
from models.training.backbones import EncoderBackbone
from pipeline.settings import Settings, load_settings
from preprocessing.batching.packing import TokenRows
from preprocessing.datasets.dataset import Dataset, read_dataset
from preprocessing.labels.by_task import label_reader_for
from preprocessing.settings import DataSettings

ROOT = Path(__file__).resolve().parent.parent
ENCODERS = {
    "MiniLM": FAST_ENCODER,
    "bert-base": "google-bert/bert-base-uncased",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "deberta-v3": "MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33",
    "modernbert": "answerdotai/ModernBERT-base",
    "granite": "ibm-granite/granite-embedding-small-english-r2",
}
# These families are measured with random weights, in transformers' default sizes.
_GENERATED_FAMILIES = ("electra", "mobilebert")
# Pairs of an example and an encoder: short texts, text pairs and long texts, then the other tasks.
CASES = (
    *((name, encoder) for encoder in ("MiniLM", "bert-base") for name in ("banking77", "mrpc", "bbc-news")),
    *(
        (name, "MiniLM")
        for name in ("goemotions", "stsb", "wnut17", "xquad", "banking77-embedding", "malay-mlm")
    ),
)
_SAMPLE_ROWS = 2000


def parser_with_peer(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder that holds banking77/ and the others")
    parser.add_argument("--peer", required=True, help="a Python that has PyTorch and transformers")
    return parser


@contextlib.contextmanager
def encoder_named(name: str, peer: str) -> Iterator[str]:
    """Yields the `encoder` setting for a short name. Any other name is passed on as it is."""
    if name not in _GENERATED_FAMILIES:
        yield ENCODERS.get(name, name)
        return
    with tempfile.TemporaryDirectory() as folder:
        run_peer(peer, "generate", Path(folder), model_type=name)
        shutil.copy(open_checkpoint(ENCODERS["bert-base"], check_weights=False).folder / "vocab.txt", folder)
        yield folder


def example_options(name: str, data: Path) -> list[str]:
    """Returns the arguments of `bertline run` for an example whose files are in `data`, on MiniLM."""
    config = str(ROOT / "examples" / f"{name}.yaml")
    settings = load_settings(config, {}, [])
    files = {key: getattr(settings, key) for key in ("data", "validation_data", "test_data")}
    paths = {
        key: data.absolute() / Path(path).relative_to(ROOT / "data") for key, path in files.items() if path
    }
    return [config, "--set=preset=fast", *(f"--set={key}={path}" for key, path in paths.items())]


def settings_of(options: list[str], encoder: str) -> Settings:
    """Returns the settings that these arguments of `bertline run` give, with the named encoder."""
    config, *overrides = options
    return load_settings(config, {"encoder": encoder}, [item.removeprefix("--set=") for item in overrides])


def dataset_of(settings: Settings) -> Dataset:
    return read_dataset(settings.section(DataSettings), label_reader_for(settings.task))


class Case(PreparedDataset):
    """A prepared example data set, with a random sample of its training rows."""

    settings: Settings

    def __init__(self, name: str, data: Path, encoder: str = ENCODERS["MiniLM"]) -> None:
        settings = settings_of(example_options(name, data), encoder)
        super().__init__(dataset_of(settings), settings)
        train = self.dataset.splits["train"]
        sample = train.take(np.random.default_rng(0).permutation(len(train))[:_SAMPLE_ROWS])
        self.texts, self.sample = text_columns(sample), self.split(sample)._replace(resample=None)
        self.backbone = EncoderBackbone.of(
            self.checkpoint.architecture, self.task, settings, self.layout.max_length
        )


def token_arrays(rows: TokenRows) -> dict[str, np.ndarray]:
    return {name: values for name, values in dataclasses.asdict(rows).items() if name != "output_positions"}


def run_peer(
    python: str,
    command: str,
    encoder: Path,
    rows: TokenRows | None = None,
    script: str = "peer.py",
    **arguments: Any,
) -> dict[str, Any]:
    """Runs a command of the script, and returns its arrays and, under "finished", its measurements."""
    tokens = token_arrays(rows) if rows else {}
    with peer_command(python, command, encoder, script, **tokens, **arguments) as command_line:
        finished = measure(command_line)
        return dict(np.load(command_line[-1])) | {"finished": finished}


def print_row(*cells: object, heading: bool = False) -> None:
    """Prints a row of a Markdown table."""
    row = f"| {' | '.join(map(str, cells))} |"
    print(f"\n{row}\n{'|---' * len(cells)}|" if heading else row, flush=True)
