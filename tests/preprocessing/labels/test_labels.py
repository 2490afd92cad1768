"""Each task's labels, as people write them."""

import json
import random

import numpy as np
import pytest

from common.errors import InputError
from preprocessing.labels.answers import Answers
from preprocessing.labels.lists import LabelLists
from preprocessing.labels.plain import Numbers, PlainText, TextPairs
from preprocessing.labels.spans import Spans, spans_in, spans_of_tags
from preprocessing.settings import DataSettings
from tests.preprocessing.helpers import dataset_of, delimited, notes, read_dataset, split_of, used, write

TEXTS = [f"message {number} needs an answer" for number in range(60)]
LISTS = [[], ["bug"], ["billing", "late fee"], ["bug", "late fee"]] * 15


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def with_cells(cell):
    return delimited([("text", "labels"), *zip(TEXTS, map(cell, LISTS), strict=True)])


def with_ticks(yes, no):
    names = ("late fee", "bug", "billing")
    rows = [(n, text, *(yes if name in LISTS[n] else no for name in names)) for n, text in enumerate(TEXTS)]
    return delimited([("id", "text", *names), *rows])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("a.csv", with_cells(mark.join)) for mark in (",", ", ", "; ", "|")),
        *(
            ("a.csv", with_cells(write))
            for write in (json.dumps, repr, lambda names: f"[{', '.join(names)}]")
        ),
        ("a.csv", with_cells(lambda names: str(np.array(names)))),
        (
            "a.csv",
            with_cells(
                lambda names: "{" + ",".join(f'"{one}"' if " " in one else one for one in names) + "}"
            ),
        ),
        (
            "a.csv",
            delimited(
                [
                    ("text", "labels", "seen", "done"),
                    *((t, "|".join(LISTS[n]), 1, n % 2) for n, t in enumerate(TEXTS)),
                ]
            ),
        ),
        *(("a.csv", with_ticks(*pair)) for pair in ((1, 0), ("1.0", "0.0"), ("TRUE", "False"), ("x", ""))),
        ("a.jsonl", lines({"text": text, "labels": names} for text, names in zip(TEXTS, LISTS, strict=True))),
    ],
)
def test_several_labels_however_they_are_written(tmp_path, name, content):
    dataset = dataset_of(tmp_path / name, content, LabelLists())
    assert [json.loads(label) for _, label in used(dataset)] == LISTS
    assert dataset.account.labels == {"billing": 15, "bug": 30, "late fee": 30}


def test_a_comma_inside_a_label_stays_beside_json_lists(tmp_path):
    lists = [["food, drink"], ["food, drink", "rent"]] * 30
    content = lines({"text": text, "labels": names} for text, names in zip(TEXTS, lists, strict=True))
    assert set(dataset_of(tmp_path / "a.jsonl", content, LabelLists()).account.labels) == {
        "food, drink",
        "rent",
    }


def test_numpy_s_numbers_are_ids_and_vectors_of_0_and_1_are_refused(tmp_path):
    content = with_cells(lambda names: str(np.array([8, 20][: len(names)])))
    assert set(dataset_of(tmp_path / "a.csv", content, LabelLists()).label_counts) == {"8", "20"}
    with pytest.raises(InputError, match="holds rows of 0 and 1"):
        dataset_of(tmp_path / "a.csv", with_cells(lambda names: [int("bug" in names), 0, 1]), LabelLists())


def test_a_week_in_which_a_label_was_never_ticked(tmp_path):
    write(tmp_path / "1.csv", with_ticks("x", ""))
    write(tmp_path / "2.csv", "text,late fee,bug,billing\na new text,,x,\nand another one,,,\n")
    dataset = read_dataset(DataSettings(data=str(tmp_path)), label_reader=LabelLists())
    assert dataset.account.labels == {"billing": 15, "bug": 31, "late fee": 30}


def test_a_tick_that_is_missing_or_odd_is_not_taken_for_no(tmp_path):
    content = with_ticks(1, 0) + "60,one more text,1,,0\n61,and another text,-1,0,0\n"
    skipped = dataset_of(tmp_path / "a.csv", content, LabelLists()).account.skipped
    assert [row.reason for row in skipped] == [
        f"neither 0 nor 1 in column {name!r}" for name in ("bug", "late fee")
    ]


def test_spellings_of_one_label_are_merged_and_an_empty_column_is_kept(tmp_path):
    merged = dataset_of(tmp_path / "a.csv", with_cells(",".join) + 'one more,"BUG,bug"\n', LabelLists())
    assert used(merged)[-1][1] == '["bug"]' and "merged into 'bug'" in notes(merged)
    content = delimited([("text", "spam", "threat"), *((text, n % 2, 0) for n, text in enumerate(TEXTS))])
    kept = dataset_of(tmp_path / "b.csv", content, LabelLists())
    assert set(kept.label_counts) == {"spam", "threat"} and "No training row has 'threat'" in notes(kept)


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        *[("4,5", 4.5), (" 1e3 ", 1000), ("−2", -2), (".5", 0.5), ("0,125", 0.125), ("1.25", 1.25)],
        *[
            ("１２", 12),
            ("1,037.25", 1037.25),
            ("1.037,25", 1037.25),
            ("1\u00a0037", 1037),
            ("1,000,000", 1e6),
        ],
        *((cell, "no number") for cell in ("nan", "1e999", "", "4 stars", "1_0")),
        *((cell, "thousands or decimals") for cell in ("1,250", "1.250")),
    ],
)
def test_numbers(tmp_path, cell, value):
    rows = [*zip(TEXTS, range(60), strict=True), ("the last text", cell)]
    dataset = dataset_of(tmp_path / "a.csv", rows, Numbers())
    if isinstance(value, str):
        assert value in dataset.account.skipped[0].reason
    else:
        assert float(used(dataset)[-1][1]) == value


def test_neither_an_id_nor_a_wild_label_is_taken_for_the_scale(tmp_path):
    prices = ["", 999_999, *(f"{50 + n % 5}.250" for n in range(400))]
    rows = [(n, f"message {n} is here", price) for n, price in enumerate(prices)]
    content = delimited([("id", "text", "price"), *rows]).replace("999999", "999999.0")
    statistics = dataset_of(tmp_path / "a.csv", content, Numbers()).label_statistics
    assert statistics == pytest.approx({"mean": 52.25, "spread": 1.41}, abs=0.15)


def test_a_spreadsheet_s_total_is_no_example(tmp_path):
    rows = [*zip(TEXTS, range(60), strict=True), ("Total:", 1770)]
    assert "sums up" in dataset_of(tmp_path / "a.csv", rows, Numbers()).account.skipped[0].reason


def test_which_numbers_are_meant_is_not_guessed(tmp_path):
    content = delimited(
        [("text", "year", "price"), *((text, 2025 + n % 2, n) for n, text in enumerate(TEXTS))]
    )
    with pytest.raises(InputError, match="name the label column"):
        dataset_of(tmp_path / "a.csv", content, Numbers())


SENTENCE = "Ana Lim met Bo Cy in #Paris {}"
ENTITIES = [(0, 7, "PER"), (12, 14, "PER"), (15, 17, "PER"), (21, 27, "LOC")]
SCHEMES = {
    "BIO": "B-PER I-PER O B-PER B-PER O B-LOC O",
    "IOB1": "I-PER I-PER O I-PER B-PER O I-LOC O",
    "BIOES": "B-PER E-PER O S-PER S-PER O S-LOC O",
}


def conll(tags, line="{word} {tag}\n", between="\n"):
    return between.join(
        "".join(
            line.format(word=word, tag=tag, place=place)
            for place, (word, tag) in enumerate(zip(SENTENCE.format(n).split(), tags.split(), strict=True), 1)
        )
        for n in range(60)
    )


def spans_as(key, write):
    return lines({"text": SENTENCE.format(n), key: [write(*one) for one in ENTITIES]} for n in range(60))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("a.conll", conll(tags)) for tags in SCHEMES.values()),
        ("a.txt", "-DOCSTART- -X- O O\n\n" + conll(SCHEMES["IOB1"], "{word} NN I-NP {tag}\r\n", "\r\n\r\n")),
        ("a.tsv", "\ufeff" + conll(SCHEMES["BIO"], "{word}\t{tag}\t\n", "\t\n")),
        ("a.iob2", conll(SCHEMES["BIO"], "{place}\t{word}\t{tag}\t-\t-\n")),
        ("a.txt", conll(SCHEMES["BIO"], "{tag} {word}\n")),
        ("a.iob2", conll(SCHEMES["BIO"], "{place}\t{word}\t{tag}\n", "\n# sent_id = next\n")),
        ("a.jsonl", spans_as("label", lambda *span: span)),
        ("a.jsonl", spans_as("spans", lambda start, end, kind: {"start": start, "end": end, "label": kind})),
        (
            "a.jsonl",
            spans_as(
                "entities", lambda start, end, kind: {"start": max(start - 1, 0), "end": end, "type": kind}
            ),
        ),
    ],
)
def test_entities_however_they_are_written(tmp_path, name, content):
    rows = used(dataset_of(tmp_path / name, content, Spans()))
    assert [(text, spans_in(label)) for text, label in rows] == [
        (SENTENCE.format(n), ENTITIES) for n in range(60)
    ]


@pytest.mark.parametrize(
    ("spans", "outcome"),
    [
        ([[4, 7, "PER"]], [(4, 7, "PER")]),
        ([{"start": 4, "end": 7, "label": "per", "text": "Ana"}], [(4, 7, "PER")]),
        ([], []),
        ([{"start": 5, "end": 8, "label": "PER", "text": "Ana"}], "must count characters"),
        ([[4, 70, "PER"]], "outside the text"),
        ([[4, 7, "PER"], [5, 9, "LOC"]], "overlap"),
        ("PER", "not a list"),
    ],
)
def test_one_row_s_spans(tmp_path, spans, outcome):
    content = spans_as("spans", lambda *span: span) + lines([{"text": "  😀 Ana came", "spans": spans}])
    dataset = dataset_of(tmp_path / "a.jsonl", content, Spans())
    if isinstance(outcome, str):
        assert outcome in dataset.account.skipped[0].reason
    else:
        assert (used(dataset)[-1][0], spans_in(used(dataset)[-1][1])) == ("  😀 Ana came", outcome)


def test_a_sentence_with_a_bad_line_is_skipped_whole(tmp_path):
    account = dataset_of(tmp_path / "a.conll", "Ana B-PER\nLim\n\n" + conll(SCHEMES["BIO"]), Spans()).account
    assert (account.rows["read"], [row.line for row in account.skipped]) == (61, [2])


def test_tags_are_read_as_seqeval_reads_them():
    from seqeval.metrics.sequence_labeling import get_entities

    chance = random.Random(0)
    for _ in range(300):
        tags = chance.choices(["O", "B-a", "I-a", "B-b", "I-b"], k=8)
        spans = spans_of_tags("w" * 8, tags)
        assert [(kind, start // 2, end // 2) for start, end, kind in spans] == get_entities(tags)


CONTEXTS = [f" In {number} it was 7, and then it was 7 again." for number in range(10, 40)]
QUESTIONS = [(f"{word} in {context[4:6]}?", context) for context in CONTEXTS for word in ("What", "How many")]


def squad():
    def asked(context):
        answers = [{"text": "7", "answer_start": 33}]
        return [{"question": question, "answers": answers} for question, own in QUESTIONS if own == context]

    return json.dumps(
        {"data": [{"paragraphs": [{"context": one, "qas": asked(one)} for one in CONTEXTS]}]}, indent=1
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", squad()),
        (
            "a.jsonl",
            lines(
                {"context": c, "question": q, "answers": {"text": ["7"], "answer_start": [33]}}
                for q, c in QUESTIONS
            ),
        ),
        (
            "a.csv",
            delimited(
                [("Question", "Context", "Answer", "answer_start"), *((*one, 7, 32) for one in QUESTIONS)]
            ),
        ),
    ],
)
def test_answers_however_they_are_written(tmp_path, name, content):
    dataset = dataset_of(tmp_path / name, content, Answers())
    assert used(dataset) == [(question, '[[33, "7"]]') for question, _ in QUESTIONS]
    splits = split_of(dataset)
    assert all(
        splits[first[0]] == splits[second[0]]
        for first, second in zip(QUESTIONS[::2], QUESTIONS[1::2], strict=True)
    )
    assert dataset.label_statistics == {"may_abstain": False}


def test_an_answer_must_be_in_its_context_and_squad_must_be_whole(tmp_path):
    content = squad().replace('"text": "7"', '"text": "8,000"', 1)
    assert (
        "not in its context" in dataset_of(tmp_path / "a.json", content, Answers()).account.skipped[0].reason
    )
    with pytest.raises(InputError, match="looks like SQuAD's JSON, but it lacks 'context'"):
        dataset_of(tmp_path / "a.json", squad().replace("context", "passage"), Answers())


@pytest.mark.parametrize(("start", "place"), [("", 19), ("6", 6), ("26.0", 26)])
def test_which_occurrence_is_the_answer(tmp_path, start, place):
    rows = [(f"How many, {n}?", f"In 2015 there were 5, not 5, of {n}.", 5, start) for n in range(60)]
    content = delimited([("question", "context", "answer", "answer_start"), *rows])
    assert used(dataset_of(tmp_path / "a.csv", content, Answers()))[0][1] == f'[[{place}, "5"]]'


def test_a_group_does_not_put_one_context_on_both_sides(tmp_path):
    rows = [(f"Why {n}?", f"Because of {n % 150}.", "Because", n) for n in range(200)]
    content = delimited([("question", "context", "answer", "author"), *rows])
    splits = dataset_of(tmp_path / "a.csv", content, Answers(), group="author").splits
    assert not set(splits["train"]["text_pair"].to_pylist()) & set(splits["test"]["text_pair"].to_pylist())


def test_plain_text_is_never_taken_for_a_table(tmp_path):
    texts = [f'"Well,{n % 2}\tsaid number {n}' for n in range(60)]
    assert [
        text for text, _ in used(dataset_of(tmp_path / "a.txt", "\n\n".join(texts), PlainText()))
    ] == texts


@pytest.mark.parametrize(
    "header", [("question", "answer", "label"), ("question1", "question2", "is_duplicate")]
)
def test_pairs_that_may_not_match_are_not_taken_for_partners(tmp_path, header):
    content = delimited([header, *((text, text[::-1], 0) for text in TEXTS)])
    with pytest.raises(InputError, match="takes every row for a matching pair"):
        dataset_of(tmp_path / "a.csv", content, TextPairs())
    with pytest.raises(InputError, match="takes no --label"):
        dataset_of(tmp_path / "a.csv", content, TextPairs(), label="label")


def test_the_longest_text_of_each_group(tmp_path):
    rows = [(text[:size], n % 2, n) for n, text in enumerate(TEXTS) for size in (12, 99, 18)]
    content = delimited([("text", "label", "source"), *rows])
    dataset = dataset_of(tmp_path / "a.csv", content, group="source", longest_of_group=True)
    assert [text for text, _ in used(dataset)] == TEXTS and dataset.account.rows["skipped"] == 120
