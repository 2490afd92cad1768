import random

import numpy as np
import pytest

from preprocessing.datasets.dataset import read_dataset
from preprocessing.datasets.near_copies import distinct_rows
from preprocessing.features import KEY
from preprocessing.hashing import SPLITS, TEST, VALIDATION, assign_splits
from preprocessing.labels.plain import NumberReader, SingleLabelReader
from preprocessing.settings import DataSettings
from tests.preprocessing.helpers import dataset_of, messages, notes, split_by_text, write
from tests.toys import messages as toy_messages

ALPHABETS = {
    "Latin": ("abcdefghijklmnop", " "),
    "Cyrillic": ("абвгдежзиклмнопр", " "),
    "Devanagari": (["का", "कि", "मु", "ने", "रो", "ता", "सी", "प"], " "),
    "Chinese": ("我的卡片在哪里订单退款包裹密码", ""),
    "Thai": (["กา", "ขี", "คุ", "งั", "จ่", "นา", "มี", "รู"], ""),
}
TEMPLATES = {
    "punctuation": ["{}", "{}?", "{}!!", "¿{}…", "{}。", "{} 🙂\ufe0f"],
    "a bare number": ["{} #{}"] * 3 + ["{}{}"] * 3,
    "other digits": ["{}", *["{} ١{}"] * 5],
    "a reference": ["{} (order {})"] * 6,
    "a reference in Chinese": ["{}，订单号{}。"] * 6,
    "several references": ["{}", "{}. My order number is {}.", "Ticket {1}: {0}", "{} ref {}-X7, thanks"] * 2,
}


def random_texts(script, count=200):
    rng, (letters, space) = random.Random(0), ALPHABETS[script]
    return [space.join("".join(rng.choices(letters, k=4)) for _ in range(5)) for _ in range(count)]


@pytest.mark.parametrize("form", TEMPLATES)
@pytest.mark.parametrize("script", ALPHABETS)
def test_near_copies_have_the_split_of_their_text(tmp_path, script, form):
    rng, rows = (
        random.Random(1),
        [(text, "ab"[number % 2]) for number, text in enumerate(random_texts(script))],
    )
    # A number that touches Latin letters is read as part of an identifier.
    templates = [
        template.replace("{}{}", "{} {}") if script == "Latin" else template for template in TEMPLATES[form]
    ]
    copies = {
        template.format(text, rng.randrange(10**6)): (text, label)
        for text, label in rows
        for template in templates
    }
    original_splits = split_by_text(dataset_of(tmp_path / "a.csv", rows))
    copy_splits = split_by_text(
        dataset_of(tmp_path / "b.csv", [(copy, label) for copy, (_, label) in copies.items()])
    )
    assert copy_splits == {copy: original_splits[text] for copy, (text, _) in copies.items()}


def test_the_key_never_changes(tmp_path):
    dataset = dataset_of(tmp_path / "a.csv", [("Refund, please! #A12", "bug"), *toy_messages(60)])
    [key] = [
        row["near_copy_key"]
        for split in dataset.splits.values()
        for row in split.to_pylist()
        if row["line"] == 2
    ]
    assert key == -1678947349439894832


def test_a_near_copy_of_a_test_row_is_not_trained_on(tmp_path):
    rows = toy_messages(60)
    test = write(tmp_path / "test.csv", [(f"{rows[0][0]}, 77!", rows[0][1])])
    [skipped] = dataset_of(tmp_path / "a.csv", rows, test_data=test).report.skipped
    assert (skipped.line, skipped.reason) == (2, "its near copy is also in the test file")
    assert not dataset_of(tmp_path / "a.csv", rows, test_data=test, near_copies=False).report.skipped


def test_numbers_that_decide_the_label_make_different_texts(tmp_path):
    rows = [
        (f"{street}, {size} square metres", 9 * size)
        for street in random_texts("Latin", 12)
        for size in range(20, 70)
    ]
    dataset = dataset_of(tmp_path / "a.csv", rows, label_reader=NumberReader())
    assert dataset.report.distinct_training_texts == len(dataset.splits["train"])


def test_a_few_templates_are_split_with_a_warning(tmp_path):
    dataset = dataset_of(tmp_path / "a.csv", [(f"{label} {text}"[1:], label) for text, label in messages(90)])
    assert "the data has only 3 different texts" in notes(dataset)


def test_a_folder_from_release_0_3_keeps_its_splits(tmp_path):
    settings = DataSettings(
        data=write(tmp_path / "a.csv", [(f"{text}?", label) for text, label in toy_messages(300)])
    )
    for name, rows in read_dataset(settings, SingleLabelReader(), split_by=KEY).splits.items():
        assert set(assign_splits(rows[KEY].to_numpy().view(np.uint64), [TEST, VALIDATION])) == {
            SPLITS.index(name)
        }


def test_each_text_counts_once_with_its_most_frequent_label():
    keys, labels = np.array([5, 5, 5, 7, 7, 9]), np.array([1, 0, 0, 1, 2, 0])
    assert distinct_rows(keys, labels).tolist() == [1, 3, 4, 5]
