"""For each task, data that the toy encoder can learn, and what its model must then answer."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pytest

from tests.toys import FILLER, TOPICS, messages, write_csv

WORDS = [word for words in TOPICS.values() for word in words]
TOPIC_OF = {word: topic for topic, words in TOPICS.items() for word in words}
# Far longer than the toy's 64 positions.
PADDING = " ".join(random.Random(0).choices(FILLER, k=300))


@dataclass
class Case:
    write: Callable  # given a folder and a source of chance, returns the data file
    texts: list[str]
    check: Callable  # given the answer for `texts`
    floors: dict[str, float]
    settings: dict = field(default_factory=dict)
    encoder: str = "wordpiece"
    pictures: tuple[str, ...] = ()  # in its report, beside those of every task
    telling: Sequence[str] = ()  # one of these words explains the answer for `texts`


def mixed(chance, words, fillers=(3, 7)):
    words = [*words, *chance.choices(FILLER, k=chance.randint(*fillers))]
    chance.shuffle(words)
    return words


def long_documents(folder, chance):
    # The telling words come after the point at which a text would be cut.
    rows = [(" ".join([*mixed(chance, [], (15, 20)), text]), label) for text, label in messages(450)]
    return write_csv(folder / "data.csv", rows)


def ticked_topics(folder, chance):
    rows = []
    for _ in range(500):
        topics = chance.sample(list(TOPICS), chance.randint(0, 2))
        words = mixed(chance, [word for topic in topics for word in chance.choices(TOPICS[topic], k=2)])
        rows.append((" ".join(words), *(int(topic in topics) for topic in TOPICS)))
    return write_csv(folder / "data.csv", rows, ("text", *TOPICS))


def prices(folder, chance):
    counts = [chance.randint(0, 4) for _ in range(500)]
    texts = (mixed(chance, ["refund"] * count + ["parcel"] * (4 - count), (4, 4)) for count in counts)
    return write_csv(
        folder / "data.csv", [(" ".join(t), 5000 + 100 * c) for t, c in zip(texts, counts, strict=True)]
    )


def sentences(folder, chance):
    blocks = []
    for _ in range(400):
        words = mixed(chance, chance.choices(WORDS, k=chance.randint(0, 2)), (3, 40))
        blocks.append(
            "".join(f"{word}\t{f'B-{TOPIC_OF[word]}' if word in WORDS else 'O'}\n" for word in words)
        )
    (folder / "data.conll").write_text("\t\n".join(blocks))
    return folder / "data.conll"


def questions(folder, chance):
    paragraphs = []
    for number in range(400):
        answer = chance.choice(WORDS)
        context = " ".join(mixed(chance, [answer], (5, 50)))
        answers = [{"text": answer, "answer_start": context.index(answer)}]
        paragraphs.append(
            {"context": context, "qas": [{"id": str(number), "question": "why", "answers": answers}]}
        )
    (folder / "data.json").write_text(json.dumps({"data": [{"title": "toys", "paragraphs": paragraphs}]}))
    return folder / "data.json"


def partners(folder, chance):
    # No word is in both texts, so the untuned encoder can only guess.
    rows = []
    for _ in range(700):
        numbers = chance.choices(range(10), k=3)
        rows.append(
            [" ".join(mixed(chance, [WORDS[side + one] for one in numbers], (1, 2))) for side in (0, 10)]
        )
    return write_csv(folder / "data.csv", rows, ("query", "passage"))


def prose(folder, chance):
    lines = [
        " ".join(
            [*chance.choices(FILLER, k=2), *chance.choice(list(TOPICS.values())) * 2, chance.choice(FILLER)]
        )
        for _ in range(600)
    ]
    (folder / "data.txt").write_text("\n".join(lines))
    return folder / "data.txt"


def check_entities(answer):
    text = answer["text"]
    found = [(one["text"], one["type"]) for one in answer["entities"] if one["start"] > 8]
    assert found == [("refund", "billing"), ("crash", "bug")]
    assert all(text[one["start"] : one["end"]] == one["text"] for one in answer["entities"])


def check_answer(answer):
    assert answer["answer"] == answer["text_pair"][answer["start"] : answer["end"]] == "courier"


def check_masks(answer):
    assert [len(guesses) for guesses in answer["masks"]] == [5, 5]
    assert answer["masks"][0][0]["token"] in TOPICS["billing"]


def equals(key, expected):
    def check(answer):
        assert answer[key] == expected

    return check


def check_vector(answer):
    assert len(answer["embedding"]) == 32 and np.linalg.norm(answer["embedding"]) == pytest.approx(
        1, abs=1e-4
    )


CLASS_PICTURES = ("What it confuses", "Calibration")
CASES = {
    "classification": Case(
        long_documents,
        ["my " * 20 + "crash error freeze slow"],
        equals("label", "bug"),
        {"accuracy": 0.85},
        {"windows": True, "max_length": 16, "class_weights": "balanced"},
        pictures=(*CLASS_PICTURES, "Coverage against precision"),
        telling=TOPICS["bug"],
    ),
    "multilabel": Case(
        ticked_topics,
        ["why is my late parcel so very late"],
        equals("labels", ["delivery"]),
        {"macro_f1": 0.85},
        pictures=CLASS_PICTURES,
        telling=TOPICS["delivery"],
    ),
    "regression": Case(
        prices,
        ["refund refund parcel refund my is so the"],
        equals("value", pytest.approx(5300, abs=40)),
        {"pearson": 0.95},
        pictures=("Predictions against labels",),
        telling=("refund", "parcel"),
    ),
    "tagging": Case(
        sentences,
        [f"Café 😀 the refund {PADDING} crash"],
        check_entities,
        {"f1": 0.95},
        {"max_length": 24},
        encoder="unigram",
        pictures=CLASS_PICTURES,
    ),
    "qa": Case(
        questions,
        ["why", f"{PADDING} courier please"],
        check_answer,
        {"exact_match": 0.9},
        {"max_length": 32},
        encoder="bpe",
        pictures=("Calibration",),
    ),
    "embedding": Case(
        partners, ["late parcel"], check_vector, {"recall": 0.4}, pictures=("Where partners rank",)
    ),
    "mlm": Case(
        prose,
        ["my is invoice charge [MASK] price card invoice charge refund price card[MASK]"],
        check_masks,
        {"accuracy": 0.25},
        {"next_sentence": True},
    ),
}
