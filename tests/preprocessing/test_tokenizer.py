import functools
import json
import re
import zipfile

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Reference
from tokenizers import Truncation, models, normalizers, pre_tokenizers, processors

from common.errors import InputError
from models.encoders.checkpoint import open_checkpoint
from preprocessing.tokenization.tokenizer import MOST_BYTES, Tokenizer
from preprocessing.tokenization.vocabulary import read_vocabulary
from tests.toys import VOCABULARY, write_tokenizer

# Lower case, and accents stripped.
MODES = [(True, None), (False, None), (True, False), (False, True)]
FRAGMENTS = [" ", "  ", "\n", "\t", "'s", "'re", "'", "ll", "``", "refund", "my", "42", "!", "é", "A"]
TRICKY = [
    *(
        "Straße",
        "wait…",
        "Brand™",
        "ﬁne",
        "½ cup",
        "ＦＵＬＬ",
        "m²",
        "Möchte",
        "ÉCOLE",
        "İstanbul",
        "ΟΔΟΣ σ ς",
    ),
    *(
        "soft\u00adhyphen",
        "zero\u200bwidth",
        "nul\x00l",
        "a\u00a0b",
        "a\x85b\x0bc\u2028d",
        "\ufffd",
        "한국어 東京",
    ),
    *(
        "é" * 60,
        "ก" * 40,
        "ж" * 60,
        "a" * 100,
        "a" * 101,
        "a" * 150,
        "e\u0301" * 100,
        "##ing",
        "",
        "   ",
        "\u0301",
    ),
    *("a [SEP] b [CLS][UNK]", "`x^y$z`", "\u1fef\u037e", "😀 \U0002b820\U0002b920", "\u2603a\u2603"),
]


@functools.cache
def every_character():
    return [chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000]


@pytest.fixture(scope="module")
def spelling_vocabulary(tmp_path_factory):
    """Spells nearly any word letter by letter, so that no difference hides inside an [UNK]."""
    letters = [
        letter
        for letter in every_character()[:0x3400] + list("한국어東京")
        if letter.strip() and letter.isprintable()
    ]
    # [UNK] comes first, so that no special id is the usual one.
    tokens = dict.fromkeys(["[UNK]", *VOCABULARY, *letters, *(f"##{letter}" for letter in letters)])
    return list(tokens), tmp_path_factory.mktemp("vocabularies")


@pytest.fixture(scope="module", params=MODES, ids=str)
def both(request, spelling_vocabulary):
    (tokens, root), (lower_case, strip_accents) = spelling_vocabulary, request.param
    folder = root / f"{lower_case}-{strip_accents}"
    folder.mkdir()
    (folder / "vocab.txt").write_text("\n".join(tokens), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"do_lower_case": lower_case, "strip_accents": strip_accents})
    )
    made = Reference(
        models.WordPiece({token: number for number, token in enumerate(tokens)}, max_input_chars_per_word=100)
    )
    made.normalizer = normalizers.BertNormalizer(lowercase=lower_case, strip_accents=strip_accents)
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    start, end = ({"ids": [tokens.index(token)]} for token in ("[CLS]", "[SEP]"))
    single = [start, {"seq": "A"}, end]
    made.post_processor = processors.TemplateProcessing(
        single, [*single, {"seq": "B", "type_id": 1}, end | {"type_id": 1}]
    )
    return Tokenizer(read_vocabulary(folder)), as_plain_text(made)


def as_plain_text(reference):
    return functools.partial(reference.compile().encode_batch, encode_special_tokens=True, padding=None)


def assert_same(ours, reference, columns, max_length=512):
    rows = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
    token_ids, segment_ids = ours.encode([tf.constant(column) for column in columns], max_length)
    results = zip(
        rows,
        token_ids.to_list(),
        segment_ids.to_list(),
        reference(rows, truncation=Truncation(max_length)),
        strict=True,
    )
    for row, ids, segments, expected in results:
        assert (ids, segments) == (expected.ids, expected.type_ids), ascii(row)


def test_known_traps(both):
    assert_same(*both, [TRICKY])


@settings(max_examples=40)
@given(texts=st.lists(st.text(st.characters(codec="utf-8") | st.sampled_from("aB .é\u0301\n")), min_size=1))
def test_any_unicode(both, texts):
    assert_same(*both, [texts])


def test_every_assigned_plane(both):
    characters = every_character()
    chosen = characters[:0x1F800] + characters[0x1F800::97]
    assert_same(
        *both, [[f"a{'a a'.join(chosen[start : start + 50])}a" for start in range(0, len(chosen), 50)]]
    )


@pytest.mark.parametrize("max_length", [8, 11, 12])
def test_pairs_are_cut_longest_first(both, max_length):
    pairs = [("a " * first, "b " * second) for first in range(15) for second in range(15)]
    assert_same(*both, list(map(list, zip(*pairs, strict=True))), max_length)


def test_a_typed_separator_stays_text(encoder):
    vocabulary = read_vocabulary(encoder)
    [ids] = Tokenizer(vocabulary).encode([tf.constant(["[SEP]"])], 16)[0].to_list()
    assert [vocabulary.tokens[number] for number in ids] == ["[CLS]", "[", "s", "##e", "##p", "]", "[SEP]"]


def test_invalid_bytes_are_dropped_and_a_huge_text_is_read_in_part(encoder):
    def pieces(texts):
        return Tokenizer(read_vocabulary(encoder)).pieces(texts).ids

    assert pieces(tf.constant([b"re\xfffund \xc3"])).to_list() == pieces(tf.constant(["refund"])).to_list()
    assert pieces(tf.constant(["a " * MOST_BYTES])).row_lengths() == [MOST_BYTES // 2]


@pytest.mark.parametrize(("words", "lower_case"), [(["word"], True), (["word", "Word"], False)])
def test_casing_follows_the_vocabulary_where_no_file_states_it(tmp_path, words, lower_case):
    (tmp_path / "vocab.txt").write_text("\n".join(["[UNK]", "[CLS]", "[SEP]", "[PAD]", "dup", "dup", *words]))
    vocabulary = read_vocabulary(tmp_path)
    assert (vocabulary.lower_case, vocabulary.strip_accents) == (lower_case, lower_case)
    assert Tokenizer(vocabulary).encode([tf.constant(["word dup"])], 8)[0].to_list() == [[1, 6, 5, 2]]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer"),
        ("tokenizer_config.json", {"never_split": ["a.b"]}, "never_split"),
        ("tokenizer_config.json", {"cls_token": "<s>"}, "lacks <s>"),
        (
            "tokenizer.json",
            {"model": {"type": "WordLevel", "vocab": {t: n for n, t in enumerate(VOCABULARY)}}},
            "WordLevel",
        ),
        ("added_tokens.json", {"covid": 900}, "covid"),
    ],
)
def test_a_tokenizer_that_would_differ_is_refused(tmp_path, file, content, cause):
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(InputError, match=cause):
        read_vocabulary(tmp_path)


def test_offsets_select_the_original_text(both):
    texts = ["Café α refund", "İİ ﬁ ǅ e\u0301 refund", "a" * 150 + " \u200b東京 refund\u0301!", ""]
    pieces = both[0].pieces(tf.constant(texts), offsets=True)
    starts, ends, opens = (pieces.ids.with_values(values).to_list() for values in pieces[1:])
    for text, *row in zip(texts, starts, ends, opens, strict=True):
        words = []
        for start, end, fresh in zip(*row, strict=True):
            words[len(words) - (not fresh) :] = [(start if fresh else words[-1][0], end)]
        expected = text.replace("\u200b東京", "東 京").replace("!", " !").split()
        assert [text[start:end] for start, end in words] == expected


def test_malaya_s_vocabulary(public_data):
    vocabulary = read_vocabulary(public_data / "malaya", public_data / "malaya" / "BERT.wordpiece")
    ids, _ = Tokenizer(vocabulary).encode([tf.constant(["Husein Comel tersangat sangatlah"])], 16)
    assert ids.to_list() == [[2, 31560, 17094, 26759, 30559, 3]]


@pytest.fixture(scope="module", params=["bpe", "bpe with a space first", "unigram"])
def trained(request, tmp_path_factory):
    """Our tokenizer and the reference, for a vocabulary of another model than WordPiece."""
    folder = write_tokenizer(tmp_path_factory.mktemp("trained"), request.param)
    return Tokenizer(read_vocabulary(folder)), as_plain_text(
        Reference.from_file(str(folder / "tokenizer.json"))
    )


@settings(max_examples=60)
@given(
    texts=st.lists(
        st.lists(st.characters(codec="utf-8") | st.sampled_from(FRAGMENTS)).map("".join), min_size=1
    )
)
def test_any_unicode_with_the_other_models(trained, texts):
    assert_same(*trained, [texts + TRICKY])
    assert_same(*trained, [texts, texts[::-1]], 13)


@pytest.mark.parametrize("kind", ["bpe", "bpe with a space first", "unigram"])
def test_both_versions_of_tokenizer_json_give_the_same_vocabulary(tmp_path, kind):
    file = write_tokenizer(tmp_path, kind) / "tokenizer.json"
    expected = read_vocabulary(tmp_path)
    Reference.from_file(file).save(file)
    assert json.loads(file.read_text())["version"] == "2.0"
    assert read_vocabulary(tmp_path) == expected


def test_offsets_with_the_other_models(trained):
    text = "my  Café's 😀 ''refund'', please"
    pieces = trained[0].pieces(tf.constant(["", text]), offsets=True)
    starts, ends, opens = (values.numpy() for values in pieces[1:])
    words = [text[start:end] for start, end in zip(starts[opens], ends[np.roll(opens, -1)], strict=True)]
    assert {"my", "Café", "😀", "refund", "please"} <= set(words)


@functools.cache
def public_lines(folder):
    lines = set()
    for path in (path for path in folder.rglob("*") if path.is_file() and ".ckpt" not in path.name):
        content = zipfile.ZipFile(path).read("train.tsv") if path.suffix == ".zip" else path.read_bytes()
        # Long lines go in pieces, so that all of each is compared.
        for line in content.decode(errors="replace").split("\n"):
            lines.update(line[start : start + 500] for start in range(0, len(line), 500))
    return sorted(lines)


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        *(f"google-bert/bert-base-{kind}" for kind in ("uncased", "cased", "multilingual-cased")),
        *("FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "albert/albert-base-v2"),
    ],
)
def test_every_line_of_the_public_data(public_data, name):
    checkpoint, lines = open_checkpoint(name), public_lines(public_data)
    ours, vocabulary = Tokenizer(checkpoint.vocabulary), checkpoint.vocabulary
    reference = as_plain_text(Reference.from_file(str(checkpoint.folder / "tokenizer.json")))
    assert_same(ours, reference, [["a short one", "x " * 30], ["and its partner", "y " * 9]], 20)
    differing = []
    for start in range(0, len(lines), 20_000):
        part = lines[start : start + 20_000]
        results = zip(
            part,
            ours.encode([tf.constant(part)], 4096)[0].to_list(),
            reference(part, truncation=None),
            strict=True,
        )
        differing += [(line, ids, expected.ids) for line, ids, expected in results if ids != expected.ids]
    print(f"{name}: {len(differing)} of {len(lines):,} lines differ")
    assert len(differing) <= (20 if vocabulary.model == "unigram" else 0)
    for line, *both in differing:
        # The two differences that docs/encoders.md states.
        first, second = (sum(vocabulary.scores[number] or 0 for number in ids) for ids in both)
        assert first == pytest.approx(second, abs=1e-4) or re.search("[\u0300-\u036f]{3}", line), ascii(line)
