"""The SQLite file of review decisions. Each decision is committed before the page shows it."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from hdlflow.errors import InputError
from hdlflow.io.storage import check_format_version

FORMAT_VERSION = 1
ACCEPTED = "accepted"
REJECTED = "rejected"
_APPLICATION_ID = int.from_bytes(b"hdlr")
_LOCK_TIMEOUT_SECONDS = 30
# The column `paper` holds a document's key, and `verdict` holds ACCEPTED or REJECTED.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS verdicts (
    paper TEXT, id TEXT, label TEXT, verdict TEXT, at TEXT DEFAULT CURRENT_TIMESTAMP,
    PRIMARY KEY (paper, label)
);
CREATE TABLE IF NOT EXISTS finished (paper TEXT PRIMARY KEY, at TEXT DEFAULT CURRENT_TIMESTAMP);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

# One document's decisions: ACCEPTED or REJECTED, by node id.
type LabelDecisions = dict[str, str]


class DecisionStore:
    """Decisions by document key, in a file that is created if it does not exist.

    There is one row for each document and label, so browser tabs do not overwrite each other.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open_transaction() as connection:
            application_id, format_version, page_count = (
                connection.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("application_id", "user_version", "page_count")
            )
            if not page_count:
                connection.executescript(_SCHEMA)
            elif application_id != _APPLICATION_ID:
                raise InputError(f"{path} is not a decision store. Set `decisions` to a new path.")
            check_format_version(path, format_version, FORMAT_VERSION)

    def get_decisions(self, key: str) -> LabelDecisions:
        """Return one document's decisions, oldest first."""
        with self._open_transaction() as connection:
            query = "SELECT label, verdict FROM verdicts WHERE paper = ? ORDER BY rowid"
            return dict(connection.execute(query, [key]))

    def get_all_decisions(self) -> dict[str, LabelDecisions]:
        """Return the decisions by document key, oldest first."""
        decisions: dict[str, LabelDecisions] = {}
        with self._open_transaction() as connection:
            query = "SELECT paper, label, verdict FROM verdicts ORDER BY rowid"
            for key, label, decision in connection.execute(query):
                decisions.setdefault(key, {})[label] = decision
        return decisions

    def get_finished_keys(self) -> set[str]:
        """Return the keys of the documents that are marked as finished."""
        with self._open_transaction() as connection:
            return {key for (key,) in connection.execute("SELECT paper FROM finished")}

    def record_decisions(
        self, key: str, document_id: str, decisions: Mapping[str, str | None]
    ) -> None:
        """Store `decisions` in one transaction. None deletes a label's decision.

        `document_id` is stored only for users who query the file directly.
        """
        delete = "DELETE FROM verdicts WHERE paper = ? AND label = ?"
        insert = "INSERT INTO verdicts (paper, id, label, verdict) VALUES (?, ?, ?, ?)"
        with self._open_transaction() as connection:
            for label, decision in decisions.items():
                connection.execute(delete, [key, label])
                if decision:
                    connection.execute(insert, [key, document_id, label, decision])

    def set_finished(self, key: str, finished: bool) -> None:
        """Mark a document as finished, or reopen it."""
        with self._open_transaction() as connection:
            connection.execute("DELETE FROM finished WHERE paper = ?", [key])
            if finished:
                connection.execute("INSERT INTO finished (paper) VALUES (?)", [key])

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            connection = sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_SECONDS)
            with closing(connection), connection:
                yield connection
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"Cannot store decisions in {self.path}: {error}. Set `decisions` to another path."
            ) from error
