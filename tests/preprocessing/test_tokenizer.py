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
from models.export import tokenizer_files
from preprocessing.features import MAX_TOKENIZED_BYTES
from preprocessing.tokenization.characters import PLACEHOLDER
from preprocessing.tokenization.token_profile import profile_tokens
from preprocessing.tokenization.tokenizer import Tokenizer
from preprocessing.tokenization.vocabulary import read_vocabulary
from tests.models.encoders.references import load_reference
from tests.models.export.toy_classifiers import portable_model
from tests.toys import VOCABULARY, write_tokenizer

# Pairs of (do_lower_case, strip_accents).
CASING_MODES = [(True, None), (False, None), (True, False), (False, True)]
FRAGMENTS = [" ", "  ", "\n", "\t", "'s", "'re", "'", "ll", "``", "refund", "my", "42", "!", "é", "A"]
FRAGMENTS += ["|||EMAIL|||", "|", "[e\u0301]", "\u0301", "\u0323", "\u1100", "\u1161", "\u11a8", "\u0958"]
ADDED_TOKENS = ["[ITEM]", "[/ITEM]", "flat", "flatpack", "Covid-19", "new york", "crème", "東京", "aa"]
BPE_AND_UNIGRAM = ["bpe", "bpe with a space first", "modern bpe", "modern bpe with a space first", "unigram"]
# A known difference: the unigram tokenizer deletes its own placeholder, which the reference reads as unknown.
CHARACTERS = st.characters(codec="utf-8", exclude_characters=PLACEHOLDER)
EDGE_CASES = [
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
    return [chr(code_point) for code_point in range(0x110000) if not 0xD800 <= code_point < 0xE000]


@pytest.fixture(scope="module")
def character_vocabulary(tmp_path_factory):
    """Spells nearly any word letter by letter, so that no difference hides inside an [UNK]."""
    letters = [
        letter
        for letter in every_character()[:0x3400] + list("한국어東京")
        if letter.strip() and letter.isprintable()
    ]
    # [UNK] comes first, so that no special id is the usual one.
    tokens = dict.fromkeys(["[UNK]", *VOCABULARY, *letters, *(f"##{letter}" for letter in letters)])
    return list(tokens), tmp_path_factory.mktemp("vocabularies")


@pytest.fixture(scope="module", params=CASING_MODES, ids=str)
def wordpiece(request, character_vocabulary):
    """Our WordPiece tokenizer and the reference from `tokenizers`."""
    (tokens, root), (lower_case, strip_accents) = character_vocabulary, request.param
    folder = root / f"{lower_case}-{strip_accents}"
    folder.mkdir()
    (folder / "vocab.txt").write_text("\n".join(tokens), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"do_lower_case": lower_case, "strip_accents": strip_accents})
    )
    reference = Reference(
        models.WordPiece(
            {token: token_id for token_id, token in enumerate(tokens)}, max_input_chars_per_word=100
        )
    )
    reference.normalizer = normalizers.BertNormalizer(lowercase=lower_case, strip_accents=strip_accents)
    reference.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    start, end = ({"ids": [tokens.index(token)]} for token in ("[CLS]", "[SEP]"))
    single = [start, {"seq": "A"}, end]
    reference.post_processor = processors.TemplateProcessing(
        single, [*single, {"seq": "B", "type_id": 1}, end | {"type_id": 1}]
    )
    return Tokenizer(read_vocabulary(folder)), reference_encoder(reference)


def reference_encoder(reference):
    return functools.partial(reference.compile().encode_batch, encode_special_tokens=True, padding=None)


def assert_same_ids(ours, reference, columns, max_length=512):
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


def test_edge_cases_match_the_reference(wordpiece):
    assert_same_ids(*wordpiece, [EDGE_CASES])


@settings(max_examples=40)
@given(texts=st.lists(st.text(st.characters(codec="utf-8") | st.sampled_from("aB .é\u0301\n")), min_size=1))
def test_any_unicode_matches_the_reference(wordpiece, texts):
    assert_same_ids(*wordpiece, [texts])


def test_every_unicode_plane_matches_the_reference(wordpiece):
    characters = every_character()
    sample = characters[:0x1F800] + characters[0x1F800::97]
    assert_same_ids(
        *wordpiece, [[f"a{'a a'.join(sample[start : start + 50])}a" for start in range(0, len(sample), 50)]]
    )


@pytest.mark.parametrize("max_length", [8, 11, 12])
def test_pairs_are_truncated_longest_first(wordpiece, max_length):
    pairs = [("a " * first, "b " * second) for first in range(15) for second in range(15)]
    assert_same_ids(*wordpiece, list(map(list, zip(*pairs, strict=True))), max_length)


def test_a_special_token_in_the_text_is_ordinary_text(encoder):
    vocabulary = read_vocabulary(encoder)
    [ids] = Tokenizer(vocabulary).encode([tf.constant(["[SEP]"])], 16)[0].to_list()
    assert [vocabulary.tokens[token_id] for token_id in ids] == [
        "[CLS]",
        "[",
        "s",
        "##e",
        "##p",
        "]",
        "[SEP]",
    ]


def test_invalid_bytes_are_dropped_and_a_huge_text_is_read_in_part(encoder):
    def tokenize(texts):
        return Tokenizer(read_vocabulary(encoder)).tokenize(texts).ids

    assert (
        tokenize(tf.constant([b"re\xfffund \xc3"])).to_list() == tokenize(tf.constant(["refund"])).to_list()
    )
    assert tokenize(tf.constant(["a " * MAX_TOKENIZED_BYTES])).row_lengths() == [MAX_TOKENIZED_BYTES // 2]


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
            {
                "model": {
                    "type": "WordLevel",
                    "vocab": {token: index for index, token in enumerate(VOCABULARY)},
                }
            },
            "WordLevel",
        ),
        ("added_tokens.json", {"covid": 900}, "covid"),
    ],
)
def test_an_unsupported_tokenizer_is_rejected(tmp_path, file, content, cause):
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(InputError, match=cause):
        read_vocabulary(tmp_path)


def test_mpnet_s_pairs_have_two_separators_also_in_an_export(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(["<s>", "<pad>", "</s>", "<unk>", "[UNK]", "a", "b"]))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "MPNetTokenizer"}))
    vocabulary = read_vocabulary(tmp_path)
    ids, segment_ids = Tokenizer(vocabulary).encode([tf.constant(["a"]), tf.constant(["b c"])], 16)
    assert (ids.to_list(), segment_ids.to_list()) == ([[0, 5, 2, 2, 6, 4, 2]], [[0] * 7])
    checkpoint, _ = load_reference("mpnet")
    checkpoint.vocabulary = vocabulary
    tokenizer_files.write_tokenizer(portable_model(checkpoint, "embedding", {}), tmp_path)
    exported = reference_encoder(Reference.from_file(tmp_path / "tokenizer.json"))
    assert read_vocabulary(tmp_path) == vocabulary
    assert_same_ids(Tokenizer(vocabulary), exported, [["a"], ["b c"]])


@pytest.fixture(scope="module")
def with_added_tokens(encoder, tmp_path_factory):
    """Our WordPiece tokenizer with added words and markers, and the folder that it was read from."""
    folder, (checkpoint, _) = tmp_path_factory.mktemp("added"), load_reference("bert")
    checkpoint.vocabulary = read_vocabulary(encoder)
    tokenizer_files.write_tokenizer(portable_model(checkpoint, "embedding", {}), folder)
    description = json.loads((folder / "tokenizer.json").read_text())
    for number, token in enumerate(ADDED_TOKENS, len(VOCABULARY)):
        is_marker = token.startswith("[")
        flags = {"special": is_marker, "normalized": not is_marker}
        description["added_tokens"].append(
            description["added_tokens"][0] | {"id": number, "content": token} | flags
        )
    (folder / "tokenizer.json").write_text(json.dumps(description))
    ours = Tokenizer(read_vocabulary(folder))
    ours.tokenize = tf.function(ours.tokenize, autograph=False, reduce_retracing=True)
    return ours, folder


def test_added_tokens_match_the_reference_and_survive_an_export(with_added_tokens, tmp_path):
    (ours, folder), rng = with_added_tokens, np.random.default_rng(0)
    parts = [
        *ADDED_TOKENS,
        *map(str.upper, ADDED_TOKENS),
        "[item]",
        "covid",
        "-",
        "19",
        "new",
        "york",
        "a",
        " ",
        "\n",
        "é",
    ]
    texts = ["".join(rng.choice(parts, rng.integers(7))) for _ in range(3000)]
    reference = Reference.from_file(folder / "tokenizer.json").compile()
    assert_same_ids(ours, functools.partial(reference.encode_batch, padding=None), [texts])
    checkpoint, _ = load_reference("bert")
    checkpoint.vocabulary = ours.vocabulary
    tokenizer_files.write_tokenizer(portable_model(checkpoint, "embedding", {}), tmp_path)
    assert read_vocabulary(tmp_path) == ours.vocabulary
    assert_same_ids(ours, reference_encoder(Reference.from_file(tmp_path / "tokenizer.json")), [texts])


def test_an_added_token_s_offsets_cover_its_original_text(with_added_tokens):
    text = "my[ITEM]New York, COVID-19[/ITEM]"
    tokens = with_added_tokens[0].tokenize(tf.constant(["", text]), offsets=True)
    spans = [text[start:end] for start, end in zip(tokens.starts, tokens.ends, strict=True)]
    assert spans == ["my", "[ITEM]", "New York", ",", "COVID-19", "[/ITEM]"] and all(tokens.opens)


@pytest.mark.parametrize(("kind", "flag"), [("unigram", "normalized"), ("bpe", "single_word")])
def test_an_added_token_that_cannot_be_matched_is_refused(tmp_path, kind, flag):
    file = write_tokenizer(tmp_path, kind) / "tokenizer.json"
    description = json.loads(file.read_text())
    description["added_tokens"].append({"id": 999, "content": "flatpack", "special": False, flag: True})
    file.write_text(json.dumps(description))
    with pytest.raises(InputError, match=r"added tokens \(flatpack\)"):
        read_vocabulary(tmp_path)


def test_offsets_select_the_original_text(wordpiece):
    texts = ["Café α refund", "İİ ﬁ ǅ e\u0301 refund", "a" * 150 + " \u200b東京 refund\u0301!", ""]
    tokens = wordpiece[0].tokenize(tf.constant(texts), offsets=True)
    starts, ends, is_word_start = (tokens.ids.with_values(values).to_list() for values in tokens[1:])
    for text, *row in zip(texts, starts, ends, is_word_start, strict=True):
        words = []
        for start, end, starts_word in zip(*row, strict=True):
            words.append((start if starts_word else words.pop()[0], end))
        expected = text.replace("\u200b東京", "東 京").replace("!", " !").split()
        assert [text[start:end] for start, end in words] == expected


def test_the_malaya_vocabulary_gives_the_known_ids(public_data):
    vocabulary = read_vocabulary(public_data / "malaya", public_data / "malaya" / "BERT.wordpiece")
    ids, _ = Tokenizer(vocabulary).encode([tf.constant(["Husein Comel tersangat sangatlah"])], 16)
    assert ids.to_list() == [[2, 31560, 17094, 26759, 30559, 3]]


@pytest.fixture(scope="module", params=BPE_AND_UNIGRAM)
def bpe_or_unigram(request, tmp_path_factory):
    """Our tokenizer and the reference, for a BPE or unigram vocabulary."""
    folder = write_tokenizer(tmp_path_factory.mktemp("trained"), request.param)
    ours = Tokenizer(read_vocabulary(folder))
    # A graph is much quicker than eager operations on many small batches.
    ours.tokenize = tf.function(ours.tokenize, autograph=False, reduce_retracing=True)
    return ours, reference_encoder(Reference.from_file(str(folder / "tokenizer.json")))


@settings(max_examples=60)
@given(texts=st.lists(st.lists(CHARACTERS | st.sampled_from(FRAGMENTS)).map("".join), min_size=1))
def test_any_unicode_matches_the_reference_with_bpe_and_unigram(bpe_or_unigram, texts):
    assert_same_ids(*bpe_or_unigram, [texts + EDGE_CASES])
    assert_same_ids(*bpe_or_unigram, [texts, texts[::-1]], 13)


@pytest.mark.parametrize("kind", BPE_AND_UNIGRAM)
def test_both_versions_of_tokenizer_json_give_the_same_vocabulary(tmp_path, kind):
    file = write_tokenizer(tmp_path, kind) / "tokenizer.json"
    expected = read_vocabulary(tmp_path)
    Reference.from_file(file).save(file)
    assert json.loads(file.read_text())["version"] == "2.0"
    assert read_vocabulary(tmp_path) == expected


def test_offsets_survive_composition_and_added_tokens(tmp_path):
    tokenizer = Tokenizer(read_vocabulary(write_tokenizer(tmp_path, "modern bpe")))
    text = "\u1100\u1161 cafe\u0301 \u0958[e\u0301]my|||EMAIL|||card"
    tokens = tokenizer.tokenize(tf.constant(["e\u0301\ufdd0", "", text]), offsets=True)
    starts, ends, opens = (tokens.ids.with_values(values)[2].numpy() for values in tokens[1:])
    words = [text[start:end] for start, end in zip(starts[opens], ends[np.roll(opens, -1)], strict=True)]
    assert words == ["\u1100\u1161", "cafe\u0301", *["\u0958"] * 2, "[e\u0301]", "my", "|||EMAIL|||", "card"]
    assert tokenizer.tokenize(tf.constant([], tf.string), offsets=True).ids.to_list() == []


@pytest.mark.parametrize(("max_length", "expected"), [(None, 2048), (8192, 8192)])
def test_only_an_explicit_max_length_goes_beyond_2048(encoder, max_length, expected):
    profile = profile_tokens(Tokenizer(read_vocabulary(encoder)), [["a " * 5000]], max_length, 8192)
    assert profile.max_length == expected


def test_only_spaces_separate_words_in_deberta_s_kind_of_unigram(tmp_path):
    file = write_tokenizer(tmp_path, "unigram") / "tokenizer.json"
    description = json.loads(file.read_text())
    del description["pre_tokenizer"]["pretokenizers"][0]
    file.write_text(json.dumps(description))
    reference = reference_encoder(Reference.from_file(file))
    assert_same_ids(Tokenizer(read_vocabulary(tmp_path)), reference, [["my\x85card is\nlate"]])


def test_offsets_select_words_with_bpe_and_unigram(bpe_or_unigram):
    text = "my  Café's 😀 ''refund'', please"
    tokens = bpe_or_unigram[0].tokenize(tf.constant(["", text]), offsets=True)
    starts, ends, is_word_start = (values.numpy() for values in tokens[1:])
    words = [
        text[start:end]
        for start, end in zip(starts[is_word_start], ends[np.roll(is_word_start, -1)], strict=True)
    ]
    assert {"my", "Café", "😀", "refund", "please"} <= set(words)


@functools.cache
def public_lines(folder):
    lines = set()
    for path in (path for path in folder.rglob("*") if path.is_file() and ".ckpt" not in path.name):
        content = zipfile.ZipFile(path).read("train.tsv") if path.suffix == ".zip" else path.read_bytes()
        # Long lines are split into chunks, so that truncation hides no difference.
        for line in content.decode(errors="replace").split("\n"):
            lines.update(line[start : start + 500] for start in range(0, len(line), 500))
    return sorted(lines)


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        *(f"google-bert/bert-base-{kind}" for kind in ("uncased", "cased", "multilingual-cased")),
        *("FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "albert/albert-base-v2"),
        "sentence-transformers/all-mpnet-base-v2",
        "MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33",
        "answerdotai/ModernBERT-base",
        "ibm-granite/granite-embedding-small-english-r2",
    ],
)
def test_the_public_data_matches_the_reference(public_data, name):
    checkpoint, lines = open_checkpoint(name, check_weights=False), public_lines(public_data)
    ours, vocabulary = Tokenizer(checkpoint.vocabulary), checkpoint.vocabulary
    reference = reference_encoder(Reference.from_file(str(checkpoint.folder / "tokenizer.json")))
    assert_same_ids(ours, reference, [["a short one", "x " * 30], ["and its partner", "y " * 9]], 20)
    differing = []
    for start in range(0, len(lines), 20_000):
        batch = lines[start : start + 20_000]
        results = zip(
            batch,
            ours.encode([tf.constant(batch)], 4096)[0].to_list(),
            reference(batch, truncation=None),
            strict=True,
        )
        differing += [(line, ids, expected.ids) for line, ids, expected in results if ids != expected.ids]
    print(
        f"{name}: {len(differing)} of {len(lines):,} lines differ",
        *(ascii(row[0][:80]) for row in differing),
        sep="\n",
    )
    assert len(differing) <= (20 if vocabulary.model == "unigram" else 0)
    for line, *encodings in differing:
        # The differences that docs/encoders.md states.
        first, second = (sum(vocabulary.scores[token_id] or 0 for token_id in ids) for ids in encodings)
        is_exempt = re.search(r"[\u0300-\u036f]{3}|\[(CLS|SEP|PAD|UNK)\]", line)
        assert first == pytest.approx(second, abs=1e-4) or is_exempt, ascii(line)
