from pathlib import Path

import pytest

from blackboard import ArgumentError, InMemoryStore, open_store


def test_memory_is_a_new_store_each_time():
    assert isinstance(open_store("memory:"), InMemoryStore)
    assert open_store("memory:") is not open_store("memory:")


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("boards.db", "boards.db"),
        ("a%20b?.db", "a%20b?.db"),
        (Path("memory:"), "memory:"),
        ("~/boards.db", "home/boards.db"),
        ("sqlite:///in/a%20b.db", "in/a b.db"),
        ("sqlite:////srv/boards.db", "/srv/boards.db"),
        ("SQLite+aiosqlite:///boards.db\n", "boards.db"),
    ],
)
def test_a_path_or_url_names_a_file_and_creates_nothing_yet(url, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert open_store(url).path == tmp_path / path
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("url", "way_out"),
    [
        ("", "InMemoryStore"),
        ("sqlite:///:memory:", "InMemoryStore"),
        ("sqlite://boards.db", "sqlite:///"),
        ("sqlite:boards.db", "sqlite:///"),
        ("sqlite:/boards.db", "sqlite:///"),
        ("sqlite:///boards.db?mode=ro", "no options"),
    ],
)
def test_a_mistyped_url_is_shown_the_right_form(url, way_out):
    with pytest.raises(ArgumentError, match=way_out):
        open_store(url)


def test_an_unknown_scheme_is_named_and_its_password_is_not():
    with pytest.raises(ArgumentError, match=r"gopher://.*file path") as caught:
        open_store("gopher://user:hunter2@db.invalid/boards")
    assert "hunter2" not in str(caught.value)


def test_a_missing_url_is_a_type_error():
    with pytest.raises(TypeError, match="string, not NoneType"):
        open_store(None)
