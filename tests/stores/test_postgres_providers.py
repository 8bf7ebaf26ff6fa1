"""Connection strings as providers hand them out, against a TLS server and a standby."""

import asyncio
import os
import re
import shlex
import shutil
import ssl
import subprocess
import traceback
from contextlib import suppress

import asyncpg
import pytest

from blackboard import ArgumentError, StoreError, open_store
from blackboard.stores.postgres.dsn import parse_dsn
from blackboard.stores.postgres.store import PostgresStore

URL = "postgresql://postgres:{password}@{host}:{port}/postgres"
JDBC = "jdbc:postgresql://{host}:{port}/postgres?user=postgres&password={password}"
KEYWORDS = "host={host} port={port} dbname=postgres user=postgres password={password}"
NEON = URL + "?sslmode=require&channel_binding=require"
CERTIFIED = "postgresql://certified@{host}:{port}/postgres?sslrootcert={authority}"

VERIFIED_BY_THE_SYSTEM = [
    JDBC + "&ssl=true",
    JDBC + "&ssl",
    JDBC + "&sslmode=require&sslfactory=org.postgresql.ssl.DefaultJavaSSLFactory",
    URL + "?sslmode=verify-full",
    URL + "?sslmode=verify-full&sslrootcert=system",
    URL + "?sslmode=require&sslrootcert=system",
    URL + "?sslaccept=strict",
    URL + "?sslmode=require&ssl=verify-full",
    f"psql '{KEYWORDS} sslrootcert=system'",
]
VERIFIED_BY_A_FILE = [
    JDBC + "&ssl=true&sslrootcert={authority}",
    URL + "?sslmode=verify-full&sslrootcert={authority}",
    URL + "?sslmode=require&sslaccept=strict&sslcert={authority}",
]
ONLY_ENCRYPTED = [
    f"psql '{URL}?sslmode=require&channel_binding=prefer'",
    URL + "?sslmode=require&supa=base-pooler.x&workaround=supabase-pooler.vercel",
    URL + "?sslmode=require&pgbouncer=true&connection_limit=1&socket_timeout=5&schema=public",
    URL + "?sslmode=require&sslaccept=accept_invalid_certs&sslnegotiation=postgres",
    URL + "?sslmode=no-verify&uselibpqcompat=true",
    URL + "?ssl=true",
    URL.replace("postgresql", "postgresql+asyncpg") + "?ssl=require&async_fallback=true",
    JDBC + "&ssl=true&sslfactory=org.postgresql.ssl.NonValidatingFactory",
    JDBC + "&ssl=true&sslmode=require&prepareThreshold=0&ApplicationName=me@work",
    KEYWORDS + " requiressl=1 gssencmode=disable sslsni=1 client_encoding=LATIN1",
]


@pytest.fixture(autouse=True)
def _bare_machine(monkeypatch, tmp_path, certificates):
    """No settings of the developer's, and a system that does not trust the server."""
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "stranger.crt"))


@pytest.fixture
def trust(monkeypatch, certificates):
    return lambda: monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "authority.crt"))


@pytest.fixture
def fill(tls_postgres, certificates):
    known = {"password": tls_postgres.password, "host": "127.0.0.1", "port": tls_postgres.port}
    known |= {"authority": certificates / "authority.crt", "folder": certificates}
    return lambda form, **changes: form.format(**known | changes)


async def ask(text, question):
    dsn = parse_dsn(text)
    connection = await asyncpg.connect(dsn.url, password=dsn.password)
    try:
        return await connection.fetchval(question)
    finally:
        await connection.close()


async def require_that_it_works_encrypted(text):
    async with open_store(text) as store:
        assert await store.list_boards() == []
    assert await ask(text, "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")


async def require_failure(text, words, server):
    with pytest.raises(StoreError, match=words) as caught:
        async with open_store(text):
            pass
    assert server.password not in "".join(traceback.format_exception(caught.value))


def advice_for(text):
    with pytest.raises(ArgumentError) as caught:
        open_store(text)
    return str(caught.value)


@pytest.mark.parametrize("form", VERIFIED_BY_THE_SYSTEM)
async def test_the_systems_authorities_and_the_name_are_checked(form, fill, trust, tls_postgres):
    await require_failure(fill(form), "certificate verify failed", tls_postgres)
    trust()
    await require_that_it_works_encrypted(fill(form))
    await require_failure(fill(form, host="localhost"), "mismatch", tls_postgres)


@pytest.mark.parametrize("form", VERIFIED_BY_A_FILE)
async def test_a_named_authority_replaces_the_systems(
    form, fill, trust, certificates, tls_postgres
):
    await require_that_it_works_encrypted(fill(form))
    await require_failure(fill(form, host="localhost"), "mismatch", tls_postgres)
    trust()
    other = fill(form, authority=certificates / "stranger.crt")
    await require_failure(other, "certificate verify failed", tls_postgres)


async def test_an_authority_named_with_no_mode_is_used(fill, certificates, tls_postgres):
    form = URL + "?sslrootcert={authority}"
    await require_that_it_works_encrypted(fill(form))
    other = fill(form, authority=certificates / "stranger.crt")
    await require_failure(other, "certificate verify failed", tls_postgres)


async def test_the_authority_in_the_home_folder_comes_before_the_systems(
    fill, trust, tmp_path, certificates, tls_postgres
):
    trust()
    (tmp_path / ".postgresql").mkdir()
    shutil.copy(certificates / "stranger.crt", tmp_path / ".postgresql/root.crt")
    await require_failure(fill(JDBC + "&ssl=true"), "certificate verify failed", tls_postgres)


async def test_the_environment_can_ask_for_the_systems_authorities(
    fill, trust, monkeypatch, tls_postgres
):
    monkeypatch.setenv("PGSSLROOTCERT", "system")
    await require_failure(fill(URL), "certificate verify failed", tls_postgres)
    trust()
    await require_that_it_works_encrypted(fill(URL))


@pytest.mark.parametrize("form", ONLY_ENCRYPTED)
async def test_a_string_that_asks_only_for_encryption_gets_it_or_fails(form, fill, postgres_server):
    await require_that_it_works_encrypted(fill(form))
    plain = fill(form, port=postgres_server.port, password=postgres_server.password)
    await require_failure(plain, "rejected SSL", postgres_server)


@pytest.mark.parametrize(
    ("form", "demand"),
    [
        (NEON, "channel_binding=require"),
        (JDBC + "&sslmode=require&channelBinding=require", "channelBinding=require"),
        (URL + "?sslmode=require&gssencmode=require", "gssencmode=require"),
        (URL + "?sslmode=require&require_auth=scram-sha-256", "require_auth=scram-sha-256"),
        (URL + "?sslmode=require&sslhostnameverifier=a.B", "sslhostnameverifier=a.B"),
    ],
)
async def test_a_demand_that_cannot_be_met_is_refused_with_advice_that_works(
    form, demand, fill, trust
):
    advice = advice_for(fill(form))
    assert demand.partition("=")[0] in advice
    [mode] = re.findall(r"remove it and set (sslmode=[\w-]+)", advice)
    mended = fill(form).replace(f"&{demand}", "").replace("sslmode=require", mode)
    assert "add sslrootcert=FILE" in advice
    await require_that_it_works_encrypted(mended + fill("&sslrootcert={authority}"))
    trust()
    await require_that_it_works_encrypted(mended)


async def test_the_advice_on_authorities_works(fill, certificates, tmp_path):
    assert "add sslrootcert=FILE" in advice_for(fill(URL + "?sslmode=verify-ca"))
    assert "call it sslrootcert" in advice_for(fill(URL + "?sslmode=require&sslcert={authority}"))
    binary = tmp_path / "FILE"
    binary.write_bytes(ssl.PEM_cert_to_DER_cert((certificates / "authority.crt").read_text()))
    form = URL + "?sslmode=verify-ca&sslrootcert={authority}"
    [command] = re.findall("`(.*)`", advice_for(fill(form, authority=binary)))
    subprocess.run(shlex.split(command), cwd=tmp_path, check=True)
    await require_that_it_works_encrypted(fill(form, authority=tmp_path / "root.pem"))


async def test_the_advice_on_a_pkcs12_identity_works(fill, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pack = "openssl pkcs12 -export -in {folder}/client.crt -inkey {folder}/client.key -out FILE"
    subprocess.run([*shlex.split(fill(pack)), "-passout", "pass:"], check=True)
    advice = advice_for(fill(CERTIFIED + "&sslidentity=FILE"))
    [(command, options)] = re.findall(r"`(.*)`, and write (\S+)", advice)
    subprocess.run([*shlex.split(command), "-passin", "pass:"], check=True)
    await require_that_it_works_encrypted(fill(f"{CERTIFIED}&{options}"))


async def test_a_client_key_is_opened_with_a_password_that_is_never_shown(fill, tmp_path):
    lock = f"openssl pkey -in {{folder}}/client.key -aes128 -passout pass:hunter2 -out {tmp_path}/k"
    subprocess.run(shlex.split(fill(lock)), check=True)
    text = fill(
        CERTIFIED + f"&sslcert={{folder}}/client.crt&sslkey={tmp_path}/k&sslpassword=hunter"
    )
    assert "hunter" not in advice_for(text)
    await require_that_it_works_encrypted(text + "2")
    assert "hunter" not in f"{open_store(text + '2')!r} {parse_dsn(text + '2')!r}"


async def test_direct_tls_reaches_a_proxy_that_speaks_nothing_else(
    fill, trust, certificates, postgres_server, postgres_url
):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates / "server.crt", certificates / "server.key")
    context.set_alpn_protocols(["postgresql"])
    protocols, relays = set(), []

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.transport.abort()

    async def relay(reader, writer):
        relays.append(asyncio.current_task())
        protocols.add(writer.get_extra_info("ssl_object").selected_alpn_protocol())
        answers, questions = await asyncio.open_connection("127.0.0.1", postgres_server.port)
        await asyncio.gather(copy(reader, questions), copy(answers, writer))

    trust()
    async with await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context) as proxy:
        port = proxy.sockets[0].getsockname()[1]
        url = postgres_url.replace(f":{postgres_server.port}/", f":{port}/")
        planetscale = f"{url}?sslmode=verify-full&sslrootcert=system&sslnegotiation=direct"
        async with open_store(planetscale) as store:
            assert await store.list_boards() == []
        await asyncio.gather(*relays)
    # PostgreSQL 17 hangs up on a direct connection that does not name its protocol.
    assert protocols == {"postgresql"}


@pytest.mark.parametrize(
    "setting",
    [
        "statement_timeout=7s",
        "options=-c%20statement_timeout%3D7s",
        "options=-c+statement_timeout=7s",
    ],
)
async def test_a_setting_reaches_the_server(setting, fill):
    assert await ask(fill(f"{URL}?{setting}"), "SHOW statement_timeout") == "7s"


async def test_a_setting_that_the_server_lacks_is_named_at_once(fill, tls_postgres):
    await require_failure(fill(URL + "?vendor_hint=1"), "vendor_hint", tls_postgres)
    # asyncpg has only begun to close the refused connection, and TLS needs the loop for that.
    await asyncio.sleep(0.1)


async def test_of_several_hosts_the_primary_is_chosen(fill, tls_standby, tls_postgres, monkeypatch):
    both = "{host}:{standby},{host}:{port}"
    login = "postgres:{password}@"
    forms = [
        f"postgresql://{login}{both}/postgres",
        f"postgresql+asyncpg://{login}/postgres?host={{host}}:{{standby}}&host={{host}}:{{port}}",
        f"postgresql+psycopg://{login}/postgres?host={{host}},{{host}}&port={{standby}},{{port}}",
        f"jdbc:postgresql://{both}/postgres?user=postgres&password={{password}}",
        "host={host},{host} port={standby},{port} user=postgres password={password}",
    ]
    texts = [fill(form, standby=tls_standby.port) for form in forms]
    for number, text in enumerate(texts):
        # Making the tables is a write.
        async with PostgresStore(text, schema=f"form_{number}", outage_timeout=2) as store:
            assert await store.list_boards() == []
        assert await ask(text, "SELECT inet_server_port()") == tls_postgres.port
    for text in (texts[0] + "?target_session_attrs=any", texts[3] + "&targetServerType=secondary"):
        assert await ask(text, "SELECT inet_server_port()") == tls_standby.port
    alone = fill(URL, port=tls_standby.port)
    assert await ask(alone, "SELECT pg_is_in_recovery()")
    monkeypatch.setenv("PGHOST", "127.0.0.1,127.0.0.1")
    monkeypatch.setenv("PGPORT", f"{tls_standby.port},{tls_postgres.port}")
    assert not await ask(fill(f"postgresql://{login}/postgres"), "SELECT pg_is_in_recovery()")
