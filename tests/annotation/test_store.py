"""The SQLite file of review decisions."""

import sqlite3
from contextlib import closing

import pytest

from hdlflow.annotation.store import ACCEPTED, FORMAT_VERSION, DecisionStore
from hdlflow.errors import InputError


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(statement)


def write_text_file(path):
    path.write_text("title\nBanks\n" * 20)


def write_other_database(path):
    execute_sql(path, "CREATE TABLE runs (id)")


def write_newer_store(path):
    execute_sql(DecisionStore(path).path, f"PRAGMA user_version = {FORMAT_VERSION + 1}")


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (write_text_file, "not a database"),
        (write_other_database, "not a decision store"),
        (write_newer_store, "Upgrade"),
    ],
)
def test_store_rejects_other_file_without_modifying_it(tmp_path, write_file, message):
    path = tmp_path / "decisions"
    write_file(path)
    original_bytes = path.read_bytes()
    with pytest.raises(InputError, match=message):
        DecisionStore(path)
    assert path.read_bytes() == original_bytes


def test_record_decisions_deletes_label_set_to_none(tmp_path):
    store = DecisionStore(tmp_path / "decisions")
    store.record_decisions("key", "1", {"E52": ACCEPTED, "G21": ACCEPTED})
    store.record_decisions("key", "1", {"E52": None})
    assert DecisionStore(store.path).get_all_decisions() == {"key": {"G21": ACCEPTED}}
