"""Permissions of the cache, and atomic replacement."""

import stat

from hdlflow.io.storage import get_cache_directory, write_atomically


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_new_cache_is_private(empty_cache):
    assert get_mode(get_cache_directory("datasets")) == 0o700
    assert get_mode(empty_cache) == 0o700


def test_existing_cache_becomes_private(empty_cache):
    (empty_cache / "datasets").mkdir(parents=True)
    empty_cache.chmod(0o755)
    get_cache_directory("runs")
    assert get_mode(empty_cache) == 0o700


def test_cache_root_with_other_files_keeps_its_mode(empty_cache):
    for directory in (empty_cache, empty_cache / "datasets", empty_cache / "photos"):
        directory.mkdir()
        directory.chmod(0o755)
    get_cache_directory("runs")
    assert get_mode(empty_cache) == 0o755
    assert get_mode(empty_cache / "photos") == 0o755
    assert get_mode(empty_cache / "datasets") == 0o700


def test_write_atomically_keeps_mode_and_symbolic_link(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link.csv"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target.name)
    with write_atomically(link) as temporary_path:
        assert temporary_path.suffix == ".csv"
        temporary_path.write_text("new")
    assert link.is_symlink()
    assert target.read_text() == "new"
    assert get_mode(target) == 0o640
