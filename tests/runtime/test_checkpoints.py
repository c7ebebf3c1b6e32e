"""Tests of `CheckpointStore`."""

from itertools import islice

import pytest

from hdlflow.runtime.checkpoints import NO_CHECKPOINTS, CheckpointStore, open_checkpoints

pytestmark = pytest.mark.usefixtures("empty_cache")


def get_or_store(store, key, value):
    return int(store.get_or_compute(key, lambda: {"value": value})["value"])


@pytest.mark.parametrize("truncated_size", [0, 2, 100, -2])
def test_get_or_compute_recomputes_only_truncated_checkpoint(tmp_path, truncated_size):
    store = CheckpointStore(tmp_path)
    assert get_or_store(store, "b", 1) == 1
    (path,) = tmp_path.glob("*.npz")
    assert get_or_store(store, "a", 1) == 1
    path.write_bytes(path.read_bytes()[:truncated_size])

    assert [get_or_store(store, key, 2) for key in "ab"] == [1, 2]
    assert get_or_store(store, "b", 3) == 2


def test_create_child_separates_keys(tmp_path):
    store = CheckpointStore(tmp_path)
    store.create_child("first").write("key", {"value": 1})
    assert store.create_child("first").read("key") == {"value": 1}
    assert store.create_child("second").read("key") is None


def test_disabled_store_writes_nothing(empty_cache):
    for store in (NO_CHECKPOINTS.create_child("a"), NO_CHECKPOINTS.open_persistent("nodes", "a")):
        store.write("key", {"value": 1})
        assert store.read("key") is None
    assert not empty_cache.exists()


def test_iter_epochs_resumes_from_last_interval(tmp_path):
    restored = []

    def iter_epochs():
        store = CheckpointStore(tmp_path)
        return store.iter_epochs("key", 5, lambda: {"weights": 7}, restored.append, interval=2)

    assert list(islice(iter_epochs(), 4)) == [0, 1, 2, 3]
    assert list(iter_epochs()) == [2, 3, 4]
    assert restored == [{"weights": 7}]
    assert list(iter_epochs()) == []


def test_open_checkpoints_keeps_results_until_success():
    def fail_after_write():
        with open_checkpoints("command") as store:
            store.write("key", {"value": 1})
            raise RuntimeError

    with pytest.raises(RuntimeError):
        fail_after_write()
    with open_checkpoints("command") as store:
        assert store.read("key") == {"value": 1}
    assert not store.directory.exists()


def test_open_checkpoints_separates_concurrent_runs():
    with open_checkpoints("command") as first, open_checkpoints("command") as second:
        assert first.directory != second.directory


def test_open_persistent_outlives_command():
    with open_checkpoints("first command") as store:
        store.open_persistent("nodes", "data").write("key", {"value": 1})
    with open_checkpoints("second command") as store:
        assert store.open_persistent("nodes", "data").read("key") == {"value": 1}


def test_read_returns_none_or_original_after_any_byte_is_corrupted(tmp_path):
    store = CheckpointStore(tmp_path)
    store.write("key", {"value": [1, 2, 3]})
    (path,) = tmp_path.glob("*.npz")
    content = path.read_bytes()
    for index, byte in enumerate(content):
        path.write_bytes(content[:index] + bytes([byte ^ 1]) + content[index + 1 :])
        arrays = store.read("key")
        assert arrays is None or arrays["value"].tolist() == [1, 2, 3]
