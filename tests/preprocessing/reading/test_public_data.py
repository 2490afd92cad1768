import pytest

from common.errors import InputError
from preprocessing.labels.answers import AnswerReader
from preprocessing.labels.spans import SpanReader
from preprocessing.reading.tables import read_table
from preprocessing.settings import DataSettings, FormatSettings
from tests import ROOT
from tests.preprocessing.helpers import read_dataset

DATA = ROOT.parent / "shared" / "data"

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not in ../shared/data")

ROW_COUNTS = {
    "banking77/train.csv": 10_003,
    "banking77/test.csv": 3_080,
    "malaya/sentiment-data-v2.csv": 3_685,
    "mrpc/train.tsv": 3_668,
    "mrpc/dev.tsv": 408,
    "rotten-tomatoes/train.tsv.zip": 156_060,
    "sst2/train.tsv": 6_920,
    "sst2/dev.tsv": 872,
    "sst2/test.tsv": 1_821,
    "uci-sentences/amazon_cells_labelled.txt": 1_000,
    "uci-sentences/imdb_labelled.txt": 1_000,
    "uci-sentences/yelp_labelled.txt": 1_000,
    "bbc-news/BBC News Train.csv": 1_490,
    "jigsaw-toxic/train_sample.csv": 1_000,
    "jigsaw-toxic/val_sample.csv": 1_000,
    "goemotions/train.tsv": 43_410,
    "goemotions/dev.tsv": 5_426,
    "goemotions/test.tsv": 5_427,
    "stsb/sts-train.csv": 5_749,
    "stsb/sts-dev.csv": 1_500,
    "stsb/sts-test.csv": 1_379,
}


@pytest.mark.parametrize("name", ROW_COUNTS)
def test_every_table_has_the_known_row_count(name):
    table = read_table(str(DATA / name), FormatSettings())
    assert (table.columns.num_rows, table.skipped) == (ROW_COUNTS[name], [])


@pytest.mark.parametrize(
    ("files", "read", "skipped", "classes", "text"),
    [
        ({"data": "banking77/train.csv", "test_data": "banking77/test.csv"}, 13_083, 31, 77, ["text"]),
        ({"data": "mrpc/train.tsv", "test_data": "mrpc/dev.tsv"}, 4_076, 2, 2, ["#1 String", "#2 String"]),
        (
            {"data": "sst2", "validation_data": "sst2/dev.tsv", "test_data": "sst2/test.tsv"},
            9_613,
            4,
            2,
            ["1"],
        ),
        ({"data": "bbc-news"}, 1_490, 0, 5, ["Text"]),
        ({"data": "uci-sentences"}, 3_000, 0, 2, ["1"]),
        ({"data": "malaya/*.csv"}, 3_685, 0, 2, ["text"]),
    ],
)
def test_defaults_are_enough(files, read, skipped, classes, text):
    settings = DataSettings(**{option: str(DATA / name) for option, name in files.items()})
    report = read_dataset(settings).report.to_json()
    assert (report["rows"]["read"], report["rows"]["skipped"]) == (read, skipped)
    assert (len(report["labels"]), report["columns"]["text"]) == (classes, text)


def test_rotten_tomatoes_needs_its_group():
    data = str(DATA / "rotten-tomatoes")
    with pytest.raises(InputError, match="--group SentenceId"):
        read_dataset(DataSettings(data=data))
    skipped = read_dataset(DataSettings(data=data, group="SentenceId")).report.skipped
    assert [row.line for row in skipped if "near copy" not in row.reason] == [2007]


@pytest.mark.parametrize(
    ("name", "label_reader", "rows"),
    [
        ("wnut17/wnut17train.conll", SpanReader(), 3_394),
        ("wnut17/emerging.dev.conll", SpanReader(), 1_009),
        ("wnut17/emerging.test.annotated", SpanReader(), 1_287),
        ("xquad/xquad.en.json", AnswerReader(), 1_190),
    ],
)
def test_conll_and_squad_files_have_the_known_row_count(name, label_reader, rows):
    counts = read_dataset(DataSettings(data=str(DATA / name)), label_reader=label_reader).report.rows
    assert (counts["read"], counts["skipped"]) == (rows, 0)
