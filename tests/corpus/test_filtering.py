"""The limit on the rows that `language` drops."""

import pandas as pd
import pytest

from hdlflow.corpus.filtering import ChangeLog, DocumentFilter
from hdlflow.errors import InputError

ENGLISH = "We study how interest rates affect the investment decisions of small firms."
GERMAN = "Wir untersuchen, wie die Zinsen die Investitionen kleiner Unternehmen beeinflussen."


def drop_foreign(english_count, german_count, language="en"):
    rows = pd.DataFrame({"text": [ENGLISH] * english_count + [GERMAN] * german_count})
    rows = rows.assign(file="a.csv", row=rows.index + 2, id=rows.index, split="")
    document_filter = DocumentFilter(rows, ChangeLog(rows))
    document_filter.drop_foreign(language, "a.csv")
    return document_filter.rows


@pytest.mark.parametrize(("english_count", "german_count"), [(18, 2), (3, 1)])
def test_drop_foreign_drops_a_tenth_or_a_single_row(english_count, german_count):
    assert len(drop_foreign(english_count, german_count)) == english_count


@pytest.mark.parametrize(("english_count", "german_count"), [(17, 2), (0, 1)])
def test_drop_foreign_rejects_more_than_a_tenth(english_count, german_count):
    with pytest.raises(InputError, match=r"would drop .*`language=any`.*`language=de`.*remove"):
        drop_foreign(english_count, german_count)


def test_drop_foreign_keeps_all_rows_with_any_language():
    assert len(drop_foreign(2, 2, "any")) == 4
