"""A throwaway PostgreSQL and pgbouncer on loopback, as context managers and as fixtures."""

import asyncio
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

START_SECONDS = 60
STOP_SECONDS = 30
LISTENERS = (
    "FROM pg_stat_activity "
    "WHERE datname = current_database() AND query LIKE 'LISTEN%' AND state = 'idle'"
)


async def eventually(look, seconds=30):
    """The first true answer about something in another process."""
    async with asyncio.timeout(seconds):
        while not (answer := look()):
            await asyncio.sleep(0.01)
    return answer


class NotInstalledError(Exception):
    """A server's program is missing. The message says how to get it."""


def find_program(name, package):
    folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: -float(p.parent.name))
    path = os.pathsep.join([os.environ.get("PATH", ""), *map(str, folders), "/usr/sbin"])
    found = shutil.which(name, path=path)
    if found is None:
        raise NotInstalledError(
            f"{name} is not installed: `apt-get install {package}` or `brew install {package}`"
        )
    return Path(found).resolve()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Daemon:
    """A server process with a folder and a port of its own."""

    def __init__(self, folder, password):
        self.folder = folder
        self.password = password
        self.port = free_port()
        self.process = None
        self._options = {"cwd": folder, "env": {**os.environ, "LC_ALL": "C"}}
        # Neither server agrees to run as root.
        if os.geteuid() == 0:
            shutil.chown(folder, "nobody")
            self._options["user"] = "nobody"

    def url(self, database="postgres"):
        return f"postgresql://postgres:{self.password}@127.0.0.1:{self.port}/{database}"

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def _write(self, name, text):
        (self.folder / name).write_text(text)
        (self.folder / name).chmod(0o644)

    def _launch(self, command):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **self._options)
        probe = [find_program("initdb", "postgresql").with_name("pg_isready"), "-qd", self.url()]
        deadline = time.monotonic() + START_SECONDS
        while subprocess.run(probe).returncode:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{self.log()}")
            time.sleep(0.02)

    def _end(self, how):
        process, self.process = self.process, None
        if process is not None:
            process.send_signal(how)
            try:
                process.wait(STOP_SECONDS)
            finally:
                process.kill()


class Postgres(Daemon):
    def __init__(self, folder):
        super().__init__(folder, secrets.token_hex(12))
        self._programs = find_program("initdb", "postgresql").parent
        self._write("password", self.password)
        options = "-D data -U postgres -A password --pwfile=password -E UTF8 --locale=C --no-sync"
        made = subprocess.run(
            [self._programs / "initdb", *options.split()], capture_output=True, **self._options
        )
        if made.returncode:
            raise RuntimeError(f"initdb failed:\n{made.stderr.decode()}")

    def start(self):
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=on"]
        settings += [f"port={self.port}", "max_connections=200"]
        self._launch([self._programs / "postgres", "-D", "data", *(f"--{s}" for s in settings)])

    def stop(self, *, crash=False):
        """With `crash` nothing is flushed, and the next start recovers from the WAL."""
        self._end(signal.SIGQUIT if crash else signal.SIGINT)

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def sql(self, statement, url=None):
        """What psql prints for the statement, with no headings."""
        command = [self._programs / "psql", "-XAtqc", statement, url or self.url()]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout.strip()

    @contextmanager
    def database(self, options=""):
        """The URL of a new, empty database."""
        name = f"test_{secrets.token_hex(6)}"
        self.sql(f"CREATE DATABASE {name} {options}")
        try:
            yield self.url(name)
        finally:
            if self.process is None:
                self.start()
            self.sql(f"DROP DATABASE {name} WITH (FORCE)")


class Pgbouncer(Daemon):
    def start(self, postgres):
        self._write("users", f'"postgres" "{self.password}"\n')
        self._write(
            "pgbouncer.ini",
            f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = plain\nauth_file = users\npool_mode = transaction\n"
            # Each transaction meets another server connection, as it would under load.
            "server_round_robin = 1\ndefault_pool_size = 4\n",
        )
        self._launch([find_program("pgbouncer", "pgbouncer"), "pgbouncer.ini"])

    def stop(self):
        self._end(signal.SIGKILL)


@contextmanager
def running_postgres():
    """A new server with fsync on: `with running_postgres() as server: server.url()`."""
    with tempfile.TemporaryDirectory(prefix="blackboard-postgres-") as folder:
        server = Postgres(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.stop(crash=True)


@contextmanager
def running_pgbouncer(postgres):
    """A pooler in transaction mode, in front of every database of that server."""
    with tempfile.TemporaryDirectory(prefix="blackboard-pgbouncer-") as folder:
        pooler = Pgbouncer(Path(folder), postgres.password)
        try:
            pooler.start(postgres)
            yield pooler
        finally:
            pooler.stop()


@pytest.fixture(scope="session")
def postgres_server():
    """One server for each test process, so a test may stop and restart it."""
    try:
        with running_postgres() as server:
            yield server
    except NotInstalledError as error:
        pytest.skip(str(error))


@pytest.fixture
def postgres_url(postgres_server):
    """An empty database."""
    with postgres_server.database() as url:
        yield url


@pytest.fixture
def pgbouncer_url(postgres_server, postgres_url):
    """The database of `postgres_url`, behind pgbouncer in transaction mode."""
    try:
        with running_pgbouncer(postgres_server) as pooler:
            yield pooler.url(urlsplit(postgres_url).path[1:])
    except NotInstalledError as error:
        pytest.skip(str(error))
