import json
import pickle

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hdlflow.corpus.preprocessing import Preprocessor, migrate_preprocessing
from hdlflow.errors import InputError
from hdlflow.taxonomy.jel import load_jel_taxonomy
from tests.support import toy

PREPROCESSOR = Preprocessor.from_taxonomy(load_jel_taxonomy())
FRAGMENTS = ["<p>", "</p>", "&amp;", "lt;", "JEL", "E52", ", ", " ", "12", "word", "(", ")", "."]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('<p class="x">Wages &amp; prices</p><script>run()</script>', "Wages & prices"),
        ("&lt;p&gt;CO<sub>2</sub> taxes", "CO2 taxes"),
        ("when a<b and c>d", "when a<b and c>d"),
        ("Prices rose 3.5% in 2020 after COVID-19", "Prices rose in after COVID-19"),
        ("We study banks. JEL Classification: E52, G21", "We study banks."),
        ("We study banks (JEL E52; G2).", "We study banks"),
        ("We study banks. E52, G21", "We study banks."),
        ("The G20 and M2 growth", "The G20 and M2 growth"),
        ("No abstract is available for this item.", ""),
        ("N/A", ""),
        ("1984", ""),
    ],
)
def test_clean_removes_html_numbers_codes_and_placeholders(text, expected):
    assert PREPROCESSOR.clean(text) == expected


def test_clean_keeps_codes_under_other_taxonomy():
    assert Preprocessor.from_taxonomy(toy.TAXONOMY).clean("Vitamins B12, D3") == "Vitamins B12, D3"


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join) | st.text())
def test_clean_is_idempotent(text):
    cleaned = PREPROCESSOR.clean(text)
    assert PREPROCESSOR.clean(cleaned) == cleaned


def test_transform_joins_cleaned_columns_without_changing_input():
    documents = pd.DataFrame({"abstract": ["<p>Rents</p>", "N/A"], "title": ["Wages", "Banks"]})
    assert PREPROCESSOR.transform(documents) == ["Wages Rents", "Banks"]
    assert documents["abstract"].tolist() == ["<p>Rents</p>", "N/A"]


def test_check_input_kind_rejects_text_for_sparse_feature_model():
    preprocessor = Preprocessor(reads_text=False)
    preprocessor.check_input_kind(preprocessor.to_frame(["8:1"]), "a.svm")
    with pytest.raises(InputError, match=r"a\.csv has text, but the model reads LSHTC"):
        preprocessor.check_input_kind(PREPROCESSOR.to_frame(["Wages"]), "a.csv")


def test_preprocessor_survives_pickling():
    assert pickle.loads(pickle.dumps(PREPROCESSOR)) == PREPROCESSOR


@pytest.mark.parametrize(
    "text",
    [
        "Type 1 diabetes rose 3.5% in 2020",
        "1984",
        ":-)",
        "vector<int> and vector<std::string>",
        "List<T>, List<B> and List<Label>",
        "run it with <filename>",
    ],
)
def test_clean_keeps_numbers_symbols_and_type_arguments_outside_jel(text):
    assert Preprocessor.from_taxonomy(toy.TAXONOMY).clean(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "<jats:p>one</jats:p><jats:p>two</jats:p>",
        "one<italic>two</italic>",
        '<mml:math display="inline"><mml:mi>one</mml:mi></mml:math>two',
        "one<P>two",
        "one<br/>two",
    ],
)
def test_clean_strips_html_jats_and_mathml_elements(text):
    assert Preprocessor().clean(text) == "one two"


@pytest.mark.parametrize(("digits", "expected"), [("9" * 5000, "\ufffd"), ("0" * 5000 + "65", "A")])
def test_clean_decodes_character_reference_of_any_length(digits, expected):
    assert Preprocessor().clean(f"word &#{digits};") == f"word {expected}"


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ("forecasting; E52, g21", "forecasting"),
        (["Money Supply; Credit; Money Multipliers E510", "forecasting"], "forecasting"),
        ("Monetary Policy (E52)\nforecasting", "forecasting"),
        ("monetary policy, forecasting", "monetary policy, forecasting"),
    ],
)
def test_transform_appends_keywords_without_jel_codes_and_headings(keywords, expected):
    documents = pd.DataFrame({"title": ["Banks"], "keywords": [keywords]})
    preprocessor = Preprocessor.from_documents(documents, load_jel_taxonomy(), "any")
    assert preprocessor.transform(documents) == [f"Banks\n{expected}"]


def test_transform_ignores_keywords_unless_training_documents_had_some():
    training = pd.DataFrame({"title": ["Banks"], "keywords": ["E52"]})
    preprocessor = Preprocessor.from_documents(training, load_jel_taxonomy(), "any")
    assert preprocessor.transform(training.assign(keywords="credit")) == ["Banks"]


def test_transform_uses_keywords_of_document_without_other_text():
    documents = pd.DataFrame({"title": [""], "keywords": ["credit"]})
    assert Preprocessor(reads_keywords=True).transform(documents) == ["credit"]


def test_input_columns_lists_only_additional_sources_of_input():
    columns = ("title=Headline", "text=abstract", "labels=Field", "abstract=")
    preprocessor = Preprocessor(reads_keywords=True, columns=columns)
    assert preprocessor.input_columns == ["Headline", "keywords"]


def test_manifest_round_trips_through_json():
    preprocessor = Preprocessor("de", reads_keywords=True, columns=("title=Headline",))
    manifest = json.loads(json.dumps(preprocessor.to_manifest()))
    assert Preprocessor.from_manifest(manifest) == preprocessor


def test_migrate_preprocessing_keeps_cleaning_and_scheme_of_format_1():
    rows = [[code, parent, "Disease"] for code, parent, _ in load_jel_taxonomy().to_rows()]
    manifest = migrate_preprocessing(rows, "any", reads_text=True)
    preprocessor = Preprocessor.from_manifest(manifest["preprocessor"])
    assert manifest["taxonomy"]["scheme"] == "jel"
    assert preprocessor.clean("Type 1 vector<int> of (E11)") == "Type vector of"
