import json
import random

import pytest

from preprocessing.datasets.label_leakage import find_label_leakage
from preprocessing.labels.by_task import label_reader_for
from tests.toys import messages

NAMES = {"billing": "card_payment", "delivery": "Late Parcel!", "bug": "故障", "account": "7"}
ROWS = [(text, NAMES[label]) for text, label in messages(400, topics=list(NAMES))]


def leakage_message(rows, earlier=None, task="classification"):
    def columns(pairs):
        texts, labels = zip(*pairs, strict=True)
        return {
            "text": texts,
            "label": labels,
            "file": ["a.csv"] * len(pairs),
            "line": range(2, len(pairs) + 2),
        }

    return find_label_leakage(columns(rows), label_reader_for(task), earlier and columns(earlier))


@pytest.mark.parametrize(
    "leak",
    [
        lambda text, name: f"{name} {text}",
        lambda text, name: f"{text[:12]} (category {name.replace('_', ' ').upper()}) {text[12:]}",
        lambda text, name: f"{text} [queue-{ord(name[0])}]",
        lambda text, name: f"{name}: {text}" if len(text) % 2 else text,
    ],
)
def test_a_name_or_a_code_in_the_texts_is_found(leak):
    message = leakage_message([(leak(text, name), name) for text, name in ROWS])
    assert "give the label away" in message and "a.csv, line" in message
    assert not any(text in message for text, _ in ROWS)


def test_a_marker_in_one_of_two_classes_is_enough():
    rows = [
        (f"{text} FRAUD", "fraud") if row % 9 == 0 else (text, "legit") for row, (text, _) in enumerate(ROWS)
    ]
    assert "'fraud' is in 100% of the texts labelled 'fraud' and 0% of the others" in leakage_message(rows)


def test_a_new_leak_in_a_few_classes_is_found_by_comparing_with_earlier_rows():
    rng = random.Random(0)
    old = [(text, f"class {rng.choice('abcdefgh')}") for text, _ in ROWS]
    new = [(f"{text} {name}" if name[-1] in "abc" else text, name) for text, name in old]
    assert not leakage_message(new) and "new texts give the label away in 3 of 8" in leakage_message(new, old)
    assert not leakage_message(new, new)


def test_a_leak_is_found_in_multilabel_data():
    rows = [(f"{text} {name}", json.dumps([name])) for text, name in ROWS]
    assert leakage_message(rows, task="multilabel")


def test_class_names_that_do_not_predict_the_label_are_not_a_leak():
    assert not leakage_message(ROWS)
    assert not leakage_message(
        [(f"{text} Options: {', '.join(NAMES.values())}", name) for text, name in ROWS]
    )
    assert not leakage_message([(f"{text} 故障" if name == "故障" else text, name) for text, name in ROWS])


@pytest.mark.parametrize("class_count", [3, 6, 20])
def test_intents_that_are_often_named_in_their_texts_are_seldom_taken_for_a_leak(public_data, class_count):
    rows = json.loads((public_data / "clinc150" / "data_full.json").read_text())["train"]
    names, rng = sorted({name for _, name in rows}), random.Random(0)
    samples = (set(rng.sample(names, class_count)) for _ in range(100))
    assert (
        sum(
            bool(leakage_message([row for row in rows if row[1] in classes_in_sample]))
            for classes_in_sample in samples
        )
        <= 1
    )
