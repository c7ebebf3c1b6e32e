"""The forms of `y`, and the matching form of predictions."""

import pandas as pd
import pytest

from hdlflow.estimators.targets import parse_targets
from hdlflow.taxonomy.hierarchy import Taxonomy

TAXONOMY = Taxonomy([("1", "", "Science"), ("11", "1", "Physics"), ("12", "1", "Biology")])


@pytest.mark.parametrize("y", [["Physics", "Biology"], [11, 12], ["Science > Physics", "12"]])
def test_single_labels_keep_their_spelling(y):
    target_format, node_ids = parse_targets(y, TAXONOMY)
    assert node_ids == [["11"], ["12"]]
    assert target_format.decode(node_ids).tolist() == y


def test_indicator_columns_may_be_names():
    y = pd.DataFrame({"Biology": [0, 1], "Physics": [1, 1]})
    target_format, node_ids = parse_targets(y, TAXONOMY)
    assert node_ids == [["11"], ["12", "11"]]
    assert target_format.decode(node_ids).tolist() == y.to_numpy().tolist()
