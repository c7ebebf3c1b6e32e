import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hdlflow.corpus.deduplication import (
    find_document_groups,
    find_first_near_duplicates,
    merge_groups,
)

VOCABULARY_SIZE = 2000
SENTENCE_LENGTH = 20


def generate_sentences(rng, count):
    word_ids = rng.integers(VOCABULARY_SIZE, size=(count, SENTENCE_LENGTH))
    return [" ".join(f"w{word_id}" for word_id in sentence) for sentence in word_ids]


def create_documents(titles, abstracts):
    return pd.DataFrame({"title": titles, "abstract": list(map(". ".join, abstracts))})


@given(st.integers(0, 2**32))
def test_near_duplicates_tolerate_two_new_sentences_but_need_more_than_one_shared(seed):
    rng = np.random.default_rng(seed)
    original, unrelated = generate_sentences(rng, 7), generate_sentences(rng, 7)
    first, second = generate_sentences(rng, 2)
    revision = [first, *original[1:3], second, *original[4:]]
    documents = create_documents(list("abc"), [original, [original[0], *unrelated], revision])
    assert find_first_near_duplicates(documents).tolist() == [0, 1, 0]


def test_near_duplicates_ignore_boilerplate():
    rng, count, repeated_row = np.random.default_rng(0), 30, 3
    boilerplate = generate_sentences(rng, 6)
    abstracts = [[*generate_sentences(rng, 2), *boilerplate] for _ in range(count)]
    documents = create_documents("Editorial", [*abstracts, abstracts[repeated_row]])
    assert find_first_near_duplicates(documents).tolist() == [*range(count), repeated_row]


def test_near_duplicates_match_on_long_title_only():
    titles = ["Who pays the tax on sugar?", "Comment", "WHO PAYS THE TAX ON SUGAR", "Comment", ""]
    documents = create_documents(titles, [["a"], ["b"], ["c"], ["d"], []])
    assert find_first_near_duplicates(documents).tolist() == [0, 1, 0, 3, 4]


def test_find_document_groups_joins_duplicates_and_near_duplicates():
    sentences = generate_sentences(np.random.default_rng(0), 8)
    texts = [". ".join(sentences[:7]), "Wages", "Banks", ". ".join(sentences[1:]), "WAGES!"]
    groups = find_document_groups(pd.DataFrame({"text": texts}, index=[7, 7, 3, 2, 1]))
    assert pd.factorize(groups)[0].tolist() == [0, 1, 2, 0, 1]


@pytest.mark.parametrize("cluster_size", [3, 21, 25, 300])
@pytest.mark.parametrize(
    ("first_character", "separator"), [(None, " "), ("一", "")], ids=["spaced", "unspaced"]
)
def test_near_duplicate_clusters_of_any_size_are_grouped(cluster_size, first_character, separator):
    rng, cluster_count, length, edit_count = np.random.default_rng(0), 6, 80, 3
    clusters = rng.permutation(np.arange(cluster_count).repeat(cluster_size))
    word_ids = rng.integers(VOCABULARY_SIZE, size=(cluster_count, length))[clusters]
    for row in word_ids:
        row[rng.integers(length, size=edit_count)] = rng.integers(VOCABULARY_SIZE, size=edit_count)
    to_word = (lambda word_id: chr(ord(first_character) + word_id)) if first_character else str
    texts = [separator.join(map(to_word, row)) for row in word_ids]

    groups = find_first_near_duplicates(pd.DataFrame({"text": texts}))

    assert pd.factorize(groups)[0].tolist() == pd.factorize(clusters)[0].tolist()


def test_near_duplicates_ignore_long_boilerplate_abstract():
    rng, count = np.random.default_rng(0), 30
    abstracts = [generate_sentences(rng, 10)] * count + [
        [text] for text in generate_sentences(rng, count)
    ]
    documents = create_documents(generate_sentences(rng, len(abstracts)), abstracts)
    assert find_first_near_duplicates(documents).tolist() == list(range(len(abstracts)))


@pytest.mark.parametrize(("template_count", "count"), [(1, 15), (1, 200), (2, 200), (6, 200)])
def test_near_duplicates_ignore_corpus_of_short_templates(template_count, count):
    templates = generate_sentences(np.random.default_rng(0), template_count)
    texts = [f"{templates[row % template_count]} case{row}" for row in range(count)]
    assert find_first_near_duplicates(pd.DataFrame({"text": texts})).tolist() == list(range(count))


def test_near_duplicates_match_on_long_chinese_title_only():
    titles = ["货币政策对企业投资的影响", "研究进展综述"] * 2
    documents = create_documents(titles, [["a"], ["b"], ["c"], ["d"]])
    assert find_first_near_duplicates(documents).tolist() == [0, 1, 0, 3]


def test_merge_groups_joins_transitively_and_skips_empty_values():
    groups = merge_groups(np.array(list("aabcd")), ["", "x", "x", "", ""])
    assert groups.tolist() == list("aaacd")
