import subprocess
import sys
import traceback
from urllib.parse import parse_qsl

import pytest

from blackboard import ArgumentError, open_store
from blackboard.stores.mongodb import MongoStore
from blackboard.stores.postgres import PostgresStore
from blackboard.stores.postgres_dsn import parse_dsn

SECRET = "hunter2"


@pytest.mark.parametrize(
    "form",
    [
        "postgres://postgres:{password}@127.0.0.1:{port}/postgres",
        "postgresql+asyncpg://postgres:{password}@127.0.0.1:{port}/postgres?ssl=disable",
        "PostgreSQL://postgres:{password}@127.0.0.1:{port}/postgres?connect_timeout=5&",
        ' "postgresql://postgres:{password}@127.0.0.1:{port}/postgres?pgbouncer=true"\r\n',
        "jdbc:postgresql://127.0.0.1:{port}/postgres?user=postgres&password={password}&ssl=false",
        "host=127.0.0.1 port={port} dbname = postgres user=postgres password='{password}'",
    ],
)
async def test_a_connection_string_works_as_it_was_pasted(postgres_server, form):
    store = open_store(form.format(password=postgres_server.password, port=postgres_server.port))
    async with store:
        assert await store.list_boards() == []
    place = f"postgresql://postgres@127.0.0.1:{postgres_server.port}/postgres"
    assert repr(store) == f"PostgresStore({place!r})"


@pytest.mark.parametrize(
    ("text", "password"),
    [
        ("postgresql://me:p@ss:w@db.invalid/b", "p@ss:w"),
        ("postgresql://me:a%2Fb+c@[::1]:5432,db.invalid/b", "a/b+c"),
        ("postgresql://db.invalid/b?password=a@b+c", "a@b+c"),
        (r"host=db.invalid password='it\'s so'", "it's so"),
    ],
)
def test_a_password_is_read_whole_and_kept_apart(text, password):
    dsn = parse_dsn(text)
    assert dsn.password == password
    assert password not in f"{dsn!r} {parse_qsl(dsn.url)}"


def test_asking_for_tls_is_never_dropped():
    assert "sslmode=require" in parse_dsn("postgresql://db.invalid/b?ssl=true").url
    assert "sslmode=verify-full" in parse_dsn("postgresql://db.invalid/b?ssl=verify-full").url
    with pytest.raises(ArgumentError, match="channel_binding=require; remove it"):
        parse_dsn("postgresql://db.invalid/b?channel_binding=require")


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://me:{}/x@db.invalid/b",
        "postgresql://me:{}#x@db.invalid/b",
        "postgresql://me:12?{}=x@db.invalid/b",
        "postgresql://me:{}",
        "postgresql://me:{}@db.invalid:99999/b",
        "postgresql:/me:{}@db.invalid/b",
        "DATABASE_URL=postgresql://me:{}@db.invalid/b",
        "host=db.invalid password='{}",
    ],
)
@pytest.mark.parametrize("make", [open_store, PostgresStore])
def test_a_mistyped_one_is_shown_the_form_and_never_quoted(make, form):
    with pytest.raises(ArgumentError, match="postgresql://") as caught:
        make(form.format(SECRET))
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_the_schema_comes_from_the_argument_or_else_the_url():
    assert PostgresStore("postgresql://db.invalid/b").schema == "public"
    assert open_store("postgresql://db.invalid/b?schema=ours").schema == "ours"
    assert PostgresStore("postgresql://db.invalid/b?schema=ours", schema="mine").schema == "mine"


@pytest.mark.parametrize("scheme", ["mongodb", "mongodb+srv"])
def test_a_mongodb_url_opens_that_store(scheme):
    store = open_store(f"{scheme}://me:{SECRET}@db.example.invalid/b")
    assert isinstance(store, MongoStore)
    assert SECRET not in repr(store)


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="asyncpg pool, not NoneType"):
        PostgresStore(None)
    with pytest.raises(ArgumentError, match="63 bytes"):
        PostgresStore("postgresql://db.invalid/b", schema="é" * 32)
    with pytest.raises(ArgumentError, match="at least 2"):
        PostgresStore("postgresql://db.invalid/b", max_connections=1)


def test_without_asyncpg_the_class_imports_and_using_it_names_the_extra():
    program = (
        "import sys; sys.modules['asyncpg'] = None\n"
        "from blackboard.stores.postgres import PostgresStore\n"
        "print(len(PostgresStore.ddl()) > 0); PostgresStore('postgresql://db.invalid/b')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "True\n"
    assert 'pip install ".[postgres]"' in done.stderr
