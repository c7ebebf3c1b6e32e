"""Train, validation and test splits: declared by the source, chronological, or stratified."""

import datetime
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from hdlflow.errors import InputError
from hdlflow.io.columns import format_location, to_text

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
SPLITS = (TRAIN, VALIDATION, TEST)
HELD_OUT_SPLITS = (VALIDATION, TEST)
SPLIT_FRACTIONS = (0.64, 0.16, 0.20)

# An indicator matrix with shape (n_documents, n_nodes).
type LabelMatrix = np.ndarray | sparse.csr_array

_SPLIT_ALIASES = {
    **dict.fromkeys((TRAIN, "training"), TRAIN),
    **dict.fromkeys((VALIDATION, "valid", "val", "dev"), VALIDATION),
    **dict.fromkeys((TEST, "testing"), TEST),
    "": "",
}
_IGNORE_GROUPS = "To ignore a `group` column, remove it or set `columns=group=`."
# Without groups, a label with this many documents is practically always in the training split.
_MIN_LEARNABLE_SUPPORT = 5
_MAX_DATE_LENGTH = 60
_YEAR = r"(?:1[5-9]|20)\d\d"
_YEAR_LAST_DATE = re.compile(r"^((\d\d?)([-/.])(\d\d?)\3(?:\d{4}|\d\d))\b")
# A year, a month and possibly a day, in digits. Catalogs write an unknown month or day as 00.
_YEAR_FIRST_DATE = re.compile(rf"^({_YEAR})(?:[-/.](\d\d?)(?:[-/.](\d\d?))?|(\d\d)(\d\d)?)(?!\d)")
_MONTH_NAME = r"(?i:\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?)"
# A cell that starts so, and that no format can parse, is an impossible date.
_DATE_START = re.compile(
    rf"{_YEAR_LAST_DATE.pattern}|\d\d?[-/.]{_YEAR}$"
    rf"|(?:\d\d?[- ]{_MONTH_NAME}|{_MONTH_NAME} \d\d?,?)[- ]{_YEAR}$"
)
# A spreadsheet's date that has lost its format: the days since the epoch, from 1927 to 2064.
_SERIAL_NUMBER = re.compile(r"[1-5][0-9]{4}(?:\.[0-9]+)?")
_SPREADSHEET_EPOCH = datetime.date(1899, 12, 30)
# Pairs of a pattern, whose first group is the date, and its `pandas.to_datetime` format.
_DATE_FORMATS = (
    (r"^([A-Za-z]{3}-\d\d)$", "%b-%y"),
    (_YEAR_LAST_DATE.pattern, "mixed"),
    (r"^(\d\d?-[A-Za-z]+-\d\d)$", "mixed"),
    # Without the time of day, or the empty fields of RIS (2010///).
    (rf"^((?:.*\D)?{_YEAR}(?!\d).*?)(?:[T ]\d\d?:.*|/*)$", "mixed"),
)


def parse_splits(cells: pd.Series) -> list[str]:
    """Return the split that each cell names, or "". `cells` is indexed by (file, row)."""
    splits = []
    for location, cell in cells.items():
        if (split := _SPLIT_ALIASES.get(to_text(cell).casefold())) is None:
            raise InputError(
                f"{format_location(location)}: `split` must be train, validation or test, "
                f"not {cell!r}."
            )
        splits.append(split)
    return splits


def parse_dates(cells: Iterable[str]) -> dict[str, str]:
    """Map each distinct cell to an ISO date such as 2024-01-31, or to "" if it has no date.

    A year or a month maps to its first day. An impossible date raises InputError.
    """
    unique_cells = sorted(set(cells))
    is_day_first = _is_day_first(unique_cells)
    iso_dates = {cell: _parse_numeric_date(cell) for cell in unique_cells}
    other_cells = [cell for cell in unique_cells if not iso_dates[cell]]
    unparsed = pd.Series(other_cells, other_cells, object).str[:_MAX_DATE_LENGTH]
    for pattern, date_format in _DATE_FORMATS:
        texts = unparsed.str.extract(pattern)[0]
        # pandas would apply `dayfirst` to year-first dates too.
        dayfirst = is_day_first and pattern == _YEAR_LAST_DATE.pattern
        dates = pd.to_datetime(texts, "coerce", dayfirst=dayfirst, utc=True, format=date_format)
        iso_dates |= dates.dropna().dt.strftime("%Y-%m-%d").to_dict()
        unparsed = unparsed[dates.isna()]
    for cell in unparsed.index:
        if _DATE_START.match(cell):
            raise _create_impossible_date_error(cell)
        # A year with a season or a non-English month, such as "Spring 2004".
        if match := re.search(rf"(?<!\d){_YEAR}(?!\d)", cell):
            iso_dates[cell] = f"{match[0]}-01-01"
    return iso_dates


def _parse_numeric_date(cell: str) -> str:
    """Return the ISO form of a serial number or a year-first date, or "" for any other cell."""
    if _SERIAL_NUMBER.fullmatch(cell):
        return (_SPREADSHEET_EPOCH + datetime.timedelta(int(float(cell)))).isoformat()
    if not (match := _YEAR_FIRST_DATE.match(cell)):
        return ""
    year, month, day, *_ = [*map(int, filter(None, match.groups())), 0]
    if month > 12 and not day and month == (year + 1) % 100:
        month = 1  # A range of years, such as 2019/20.
    try:
        return datetime.date(year, month or 1, day or 1).isoformat()
    except ValueError:
        raise _create_impossible_date_error(cell) from None


def _create_impossible_date_error(cell: str) -> InputError:
    return InputError(f"`date` has the impossible date {cell!r}. Correct it, or leave it empty.")


def _is_day_first(cells: list[str]) -> bool:
    """Infer the field order of dates like 01/02/2024 from a 13/02/2024, or a date with dots."""
    dates = [match.groups() for cell in cells if (match := _YEAR_LAST_DATE.match(cell))]
    is_day_first = any(int(first) > 12 or separator == "." for _, first, separator, _ in dates)
    is_month_first = any(int(second) > 12 for *_, second in dates)
    ambiguous = [date for date, first, _, second in dates if int(first) != int(second)]
    if ambiguous and is_day_first == is_month_first:
        raise InputError(
            f"Cannot infer whether the day or the month comes first, as in {ambiguous[0]}. "
            "Write the dates as 2024-01-31."
        )
    return is_day_first


def split_by_date(groups: np.ndarray, declared_splits: np.ndarray, dates: np.ndarray) -> np.ndarray:
    """Assign the oldest groups to train and the newest to test. No date is in two splits.

    A group has the date of its oldest document, and a group without a date ("") is in train.
    All arrays have shape `(n_documents,)`.
    """
    if (declared_splits != "").any():
        raise InputError(
            "The data declares its own splits. To split by date instead, set `columns` to split=."
        )
    if 2 * np.count_nonzero(dates == "") > len(dates):
        raise InputError(
            "Most documents have no valid date to split by, such as 2024-01-31 or 2024. "
            "Name the date column with `columns`, as in date=Published."
        )
    group_dates = pd.Series(dates).replace("", None).groupby(groups).transform("min").fillna("")
    days, ranks, sizes = np.unique(group_dates.tolist(), return_inverse=True, return_counts=True)
    # Each split needs at least one date, and "" is not a date.
    min_train_days = 1 + (days[0] == "")
    if len(days) < min_train_days + 2:
        message = "A split by date needs documents with at least three different dates."
        if len(set(dates) - {""}) >= len(SPLITS):
            message += f" Each group has the date of its oldest document. {_IGNORE_GROUPS}"
        raise InputError(message)
    fractions = np.cumsum(sizes) / len(dates)
    ends = [int(np.abs(fractions - end).argmin()) + 1 for end in np.cumsum(SPLIT_FRACTIONS[:2])]
    validation_start = int(np.clip(ends[0], min_train_days, len(days) - 2))
    test_start = int(np.clip(ends[1], validation_start + 1, len(days) - 1))
    split_indices = np.searchsorted([validation_start, test_start], ranks, "right")
    return np.array(SPLITS, dtype=object)[split_indices]


def split_groups(
    groups: np.ndarray,
    declared_splits: np.ndarray,
    labels: LabelMatrix,
    seed: int,
    previous_splits: np.ndarray,
) -> np.ndarray:
    """Apply `complete_splits` to groups, so that the documents of a group share a split.

    A document that is declared as validation or test keeps that split. `groups` has one key for
    each document; see `complete_splits` for the other arguments.
    """
    group_indices = pd.factorize(groups)[0]
    rows, sizes = np.arange(len(groups)), np.bincount(group_indices)
    members = sparse.csr_array(
        (np.ones(len(rows), int), (group_indices, rows)), (len(sizes), len(rows))
    )
    declared = _merge_group_splits(group_indices, declared_splits)
    previous = _merge_group_splits(group_indices, previous_splits)
    # If the previous run ignored the groups, nearly every group would now be in train.
    was_held_out = np.isin(previous_splits, HELD_OUT_SPLITS)
    if 2 * np.count_nonzero(previous[group_indices][was_held_out] == TRAIN) > was_held_out.sum():
        previous[:] = ""
    splits = complete_splits(declared, members @ labels, seed, previous, sizes)[group_indices]
    return np.where(np.isin(declared_splits, HELD_OUT_SPLITS), declared_splits, splits)


def check_user_groups(
    user_groups: np.ndarray, splits: np.ndarray, labels: LabelMatrix, required_splits: Iterable[str]
) -> None:
    """Raise InputError if a value of the `group` column is in two splits, or they are unusable.

    They are unusable if one of `required_splits` is empty, or if most held-out documents have a
    frequent label that train lacks. Both happen if the column holds categories. "" is no group.
    """
    split_counts = pd.Series(splits).groupby(user_groups).nunique().drop("", errors="ignore")
    if split_counts.empty:
        return
    if split_counts.max() > 1:
        raise InputError(
            f"The declared splits divide the rows whose `group` is {split_counts.idxmax()!r}. "
            f"Give them one split. {_IGNORE_GROUPS}"
        )
    is_train = splits == TRAIN
    is_unseen = (labels[is_train].sum(axis=0) == 0) & (labels.sum(axis=0) >= _MIN_LEARNABLE_SUPPORT)
    if empty_splits := [split for split in required_splits if split not in splits]:
        problem = f"the {empty_splits[0]} split is empty"
    elif 2 * np.count_nonzero(labels[~is_train] @ is_unseen.astype(int)) > (~is_train).sum():
        problem = "most held-out documents have a label that no training document has"
    else:
        return
    raise InputError(
        f"Rows with the same `group` share a split, and with its {len(split_counts):,} distinct "
        f"values, {problem}. {_IGNORE_GROUPS}"
    )


def _merge_group_splits(group_indices: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Return one split a group. Train takes precedence: a model may have been fitted on it."""
    names = [*SPLITS, ""]
    ranks = pd.Series(pd.Index(names).get_indexer(splits)).groupby(group_indices).min()
    return np.array(names, dtype=object)[ranks]


def complete_splits(
    declared_splits: Sequence[str] | np.ndarray,
    labels: LabelMatrix,
    seed: int,
    previous_splits: np.ndarray | None = None,
    sizes: np.ndarray | None = None,
) -> np.ndarray:
    """Assign a split to each row that has none, and ensure that there are validation rows.

    Args:
        declared_splits: The split in the source, or "", with shape `(n_documents,)`. If no
            validation row results, some are taken from train.
        labels: Indicator matrix with shape `(n_documents, n_nodes)`.
        seed: Seed of the stratification.
        previous_splits: The split from an earlier run, or "". A row keeps it if none is declared.
        sizes: The document count of each row, if rows are groups. `labels` then has counts.
    """
    splits, names = np.array(declared_splits, dtype=object), np.array(SPLITS, dtype=object)
    if previous_splits is None:
        previous_splits = np.full(len(splits), "")
    if sizes is None:
        sizes = np.ones(len(splits), int)
    previous = pd.Index(SPLITS).get_indexer(previous_splits)
    if VALIDATION not in splits:
        splits[(splits == TRAIN) & (previous == SPLITS.index(VALIDATION))] = VALIDATION
    is_unset = splits == ""
    folds = stratify(labels[is_unset], SPLIT_FRACTIONS, seed, previous[is_unset], sizes[is_unset])
    splits[is_unset] = names[folds]
    if VALIDATION not in splits[is_unset] and VALIDATION not in declared_splits:
        rows = splits != TEST
        # A previous split is kept, unless that would leave the validation split empty.
        is_fixed = (previous >= 0) & (VALIDATION in splits)
        preset = np.where(is_fixed, splits == VALIDATION, -1)[rows]
        splits[rows] = names[stratify(labels[rows], SPLIT_FRACTIONS[:2], seed, preset, sizes[rows])]
    return splits


def stratify(
    labels: LabelMatrix,
    fractions: Sequence[float],
    seed: int,
    preset: np.ndarray | None = None,
    sizes: np.ndarray | None = None,
) -> np.ndarray:
    """Return a fold index for each row, so that every label is divided close to `fractions`.

    This is the iterative stratification of Sechidis, Tsoumakas and Vlahavas: the label with the
    fewest unassigned rows is processed first, and each of its rows goes to the fold with the
    largest deficit of that label. `preset` has the fold of rows that already have one,
    and -1 elsewhere. If rows are groups, `sizes` has their document counts, and `labels` their
    label counts.
    """
    rng = np.random.default_rng(seed)
    row_count = labels.shape[0]
    if sizes is None:
        sizes = np.ones(row_count, int)
    # Rows without labels are stratified as one more label.
    is_unlabeled = sparse.csr_array(((labels.sum(axis=1) == 0) * sizes)[:, None])
    by_row = sparse.hstack([sparse.csr_array(labels), is_unlabeled], format="csr")
    by_label = by_row.tocsc()
    unassigned_counts = by_label.sum(axis=0).astype(float)
    weights = np.array(fractions) / sum(fractions)
    deficits = np.outer(unassigned_counts, weights)
    capacities = sizes.sum() * weights
    folds = np.full(row_count, -1) if preset is None else preset.copy()
    for fold in range(len(fractions)):
        label_counts = by_row[folds == fold].sum(axis=0)
        deficits[:, fold] -= label_counts
        unassigned_counts -= label_counts
        capacities[fold] -= sizes[folds == fold].sum()

    def get_priority(fold: int) -> tuple[bool, float, float]:
        # Full folds rank last. Otherwise many rare labels would all be assigned to train.
        return capacities[fold] > min_capacity, deficits[label, fold], capacities[fold]

    while unassigned_counts.any():
        label = np.where(unassigned_counts > 0, unassigned_counts, np.inf).argmin()
        rows = by_label.indices[by_label.indptr[label] : by_label.indptr[label + 1]]
        rows = rng.permutation(rows[folds[rows] < 0])
        # Large groups go first, while a fold can still hold them.
        for row in rows[np.argsort(-sizes[rows], kind="stable")]:
            min_capacity = (sizes[row] - 1) / 2
            folds[row] = fold = max(range(len(fractions)), key=get_priority)
            entries = slice(by_row.indptr[row], by_row.indptr[row + 1])
            deficits[by_row.indices[entries], fold] -= by_row.data[entries]
            unassigned_counts[by_row.indices[entries]] -= by_row.data[entries]
            capacities[fold] -= sizes[row]
    return folds
