import json
import random

import pytest

from preprocessing.datasets.label_leakage import find_label_leakage
from preprocessing.labels.by_task import label_reader_for
from tests.toys import messages

NAMES = {"billing": "card_payment", "delivery": "Late Parcel!", "bug": "故障", "account": "7"}
ROWS = [(text, NAMES[label]) for text, label in messages(400, topics=list(NAMES))]


def giveaway(rows, earlier=None, task="classification"):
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
    message = giveaway([(leak(text, name), name) for text, name in ROWS])
    assert "give the label away" in message and "a.csv, line" in message
    assert not any(text in message for text, _ in ROWS)


def test_a_mark_on_one_of_two_classes_is_enough():
    rows = [
        (f"{text} FRAUD", "fraud") if row % 9 == 0 else (text, "legit") for row, (text, _) in enumerate(ROWS)
    ]
    assert "'fraud' is in 100% of the texts labelled 'fraud' and 0% of the others" in giveaway(rows)


def test_a_leak_in_some_classes_of_the_new_rows_shows_beside_the_earlier_rows():
    chance = random.Random(0)
    old = [(text, f"class {chance.choice('abcdefgh')}") for text, _ in ROWS]
    new = [(f"{text} {name}" if name[-1] in "abc" else text, name) for text, name in old]
    assert not giveaway(new) and "new texts give the label away in 3 of 8" in giveaway(new, old)
    assert not giveaway(new, new)


def test_lists_of_labels():
    rows = [(f"{text} {name}", json.dumps([name])) for text, name in ROWS]
    assert giveaway(rows, task="multilabel")


def test_names_that_tell_nothing_are_no_leak():
    assert not giveaway(ROWS)
    assert not giveaway([(f"{text} Options: {', '.join(NAMES.values())}", name) for text, name in ROWS])
    assert not giveaway([(f"{text} 故障" if name == "故障" else text, name) for text, name in ROWS])


@pytest.mark.parametrize("classes", [3, 6, 20])
def test_intents_that_are_often_named_in_their_texts_are_seldom_taken_for_a_leak(public_data, classes):
    rows = json.loads((public_data / "clinc150" / "data_full.json").read_text())["train"]
    names, chance = sorted({name for _, name in rows}), random.Random(0)
    samples = (set(chance.sample(names, classes)) for _ in range(100))
    assert sum(bool(giveaway([row for row in rows if row[1] in own])) for own in samples) <= 1
