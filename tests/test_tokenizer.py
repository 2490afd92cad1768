import functools
import json
import zipfile

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import BertWordPieceTokenizer
from tokenizers import Tokenizer as Reference

from models.checkpoint import Checkpoint
from preprocessing.errors import InputError
from preprocessing.tokenizer import MOST_BYTES, Tokenizer
from preprocessing.vocabulary import read_vocabulary
from tests.toys import VOCABULARY

# Lower case, and accents stripped.
MODES = [(True, None), (False, None), (True, False), (False, True)]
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
    made = BertWordPieceTokenizer(
        str(folder / "vocab.txt"), lowercase=lower_case, strip_accents=strip_accents
    )
    return Tokenizer(read_vocabulary(folder)), as_plain_text(Reference.from_str(made.to_str()))


def as_plain_text(reference):
    reference.encode_special_tokens = True
    reference.no_padding()
    return reference


def assert_same(ours, reference, columns, max_length=512):
    reference.enable_truncation(max_length)
    rows = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
    token_ids, segment_ids = ours.encode([tf.constant(column) for column in columns], max_length)
    results = zip(
        rows, token_ids.to_list(), segment_ids.to_list(), reference.encode_batch_fast(rows), strict=True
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
    pieces = Tokenizer(read_vocabulary(encoder)).pieces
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
        ("tokenizer.json", {"model": {"type": "Unigram"}}, "Unigram"),
        ("added_tokens.json", {"covid": 900}, "covid"),
    ],
)
def test_a_tokenizer_that_would_differ_is_refused(tmp_path, file, content, cause):
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(InputError, match=cause):
        read_vocabulary(tmp_path)


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google-bert/bert-base-cased"])
def test_every_line_of_the_public_data(public_data, name):
    checkpoint = Checkpoint(name)
    ours = Tokenizer(checkpoint.vocabulary)
    reference = as_plain_text(Reference.from_file(str(checkpoint.folder / "tokenizer.json")))
    for path in (path for path in public_data.rglob("*") if path.is_file() and ".ckpt" not in path.name):
        content = zipfile.ZipFile(path).read("train.tsv") if path.suffix == ".zip" else path.read_bytes()
        # Long lines go in pieces, so that all of each is compared.
        lines = [
            line[start : start + 500]
            for line in content.decode(errors="replace").split("\n")
            for start in range(0, len(line), 500)
        ]
        assert_same(ours, reference, [lines], 2048)
