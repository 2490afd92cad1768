import pytest
from pydantic import ValidationError

from common.errors import InputError
from preprocessing.reading.columns import text_columns
from preprocessing.settings import DataSettings
from tests import toys
from tests.preprocessing.helpers import dataset_of, delimited, messages, read_as_table, read_dataset

VALUES = {
    "id": lambda number: str(number),
    "time": lambda number: f"2024-03-01 10:{number:02}",
    "prose": lambda number: f"please look at order {number}",
    "chinese": lambda number: f"请帮我查一下订单{number}",
    "class": lambda number: ("lost card", "late delivery")[number % 2],
    "stars": lambda number: str(number % 5),
}


def csv_with_columns(**kinds):
    return delimited(
        [list(kinds), *([VALUES[kind](number) for kind in kinds.values()] for number in range(40))]
    )


@pytest.mark.parametrize(
    ("kinds", "text", "label"),
    [
        ({"Nr": "id", "Zeit": "time", "Thema": "class", "Anfrage": "prose"}, ["Anfrage"], "Thema"),
        ({"编号": "id", "内容": "chinese", "类别": "stars"}, ["内容"], "类别"),
        ({"review": "stars", "wording": "prose"}, ["wording"], "review"),
        ({"body": "prose", "Text": "prose", "rating": "stars", "Label": "class"}, ["Text"], "Label"),
        ({"hypothesis": "prose", "premise": "prose", "y": "class"}, ["premise", "hypothesis"], "y"),
    ],
)
def test_obvious_columns_are_detected(tmp_path, kinds, text, label):
    report = dataset_of(tmp_path / "a.csv", csv_with_columns(**kinds)).report
    assert report.to_json()["columns"] == {"text": text, "label": label, "group": None}
    assert repr(label) in report.notes[0]


@pytest.mark.parametrize(
    ("kinds", "settings", "message"),
    [
        ({"subject": "prose", "story": "prose", "label": "class"}, {}, "--text.*'subject'.*'story'"),
        ({"text": "prose", "topic": "class", "rating": "stars"}, {}, "--label.*'topic'.*'rating'"),
        ({"text": "prose", "label": "class"}, {"text": "body"}, "no column 'body' for --text.*'text'"),
        ({"text": "prose", "label": "class"}, {"group": "3"}, "no column '3' for --group"),
        ({"text": "prose", "label": "class"}, {"text": "text", "label": "1"}, "'text' is named twice"),
        ({"text": "prose", "label": "class"}, {"label": ["a", "b"]}, "--label was given 2 times"),
        ({"text": "prose"}, {}, "no column left for the label"),
    ],
)
def test_ambiguous_or_wrong_columns_are_an_error(tmp_path, kinds, settings, message):
    with pytest.raises(InputError, match=message):
        dataset_of(tmp_path / "a.csv", csv_with_columns(**kinds), **settings)


def test_a_duplicate_column_name_is_an_error(tmp_path):
    content = delimited([("text", "label", "label"), *[(*row, "x") for row in messages(30)]])
    with pytest.raises(InputError, match=r"'label \(2\)'.*'label \(3\)'"):
        dataset_of(tmp_path / "a.csv", content, label="label")


def test_text_columns_for_a_file_with_no_labels(tmp_path):
    table = read_as_table(
        tmp_path / "a.csv", csv_with_columns(**{"id": "id", "First Part": "prose", "Second": "prose"})
    )
    assert text_columns(table, [], 2) == ["First Part", "Second"]
    assert text_columns(table, ["3", " first  PART"], 2) == ["Second", "First Part"]
    with pytest.raises(InputError, match="name the text column"):
        text_columns(table, [], 1)
    with pytest.raises(InputError, match="takes 2 texts"):
        text_columns(table, ["Second"], 2)


@pytest.mark.parametrize("setting", [{"separator": "::"}, {"encoding": "klingon"}, {"encoding": "hex"}])
def test_invalid_format_settings_are_refused_before_reading(setting):
    with pytest.raises(ValidationError, match=next(iter(setting))):
        DataSettings(**setting)


def test_slice_columns_reach_the_test_split_and_only_its_file_needs_them(tmp_path):
    data = toys.write_csv(tmp_path / "data.csv", toys.messages(90))
    rows = [(*row, " Web" if index % 2 else "web") for index, row in enumerate(toys.messages(9, seed=1))]
    test = toys.write_csv(tmp_path / "test.csv", rows, ("text", "label", "Channel"))
    dataset = read_dataset(DataSettings(data=str(data), test_data=str(test), slices="channel"))
    assert dataset.splits["test"]["slice:channel"].to_pylist() == ["web"] * 9
    with pytest.raises(InputError, match="no column 'channel' for slices"):
        read_dataset(DataSettings(data=str(data), slices="channel"))
