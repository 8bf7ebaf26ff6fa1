"""A throwaway mongod on loopback."""

import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import pymongo
import pytest

START_SECONDS = 60
MISSING = (
    "mongod is not on PATH; install MongoDB, for example with "
    "`micromamba create -n mongodb -c conda-forge mongodb`, and add its bin folder"
)


class Mongod:
    """One server and its files. `url` names no database."""

    def __init__(self, folder, options):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"mongodb://127.0.0.1:{self.port}"
        self.process = None
        self._folder = folder
        self._options = options

    def client(self):
        return pymongo.MongoClient(self.url, directConnection=True)

    def start(self):
        with (self._folder / "output").open("a") as output:
            self.process = subprocess.Popen(
                [
                    "mongod",
                    f"--dbpath={self._folder}",
                    f"--port={self.port}",
                    "--bind_ip=127.0.0.1",
                    "--nounixsocket",
                    "--wiredTigerCacheSizeGB=0.25",
                    "--setParameter=enableTestCommands=1",
                    "--setParameter=diagnosticDataCollectionEnabled=false",
                    *self._options,
                ],
                stdout=output,
                stderr=output,
            )
        self.wait_until(self._is_listening)

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def wait_until(self, condition):
        deadline = time.monotonic() + START_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                output = (self._folder / "output").read_text()
                raise RuntimeError(f"mongod did not start:\n{output[-3000:]}")
            time.sleep(0.02)

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextmanager
def running_mongod(*, replica_set=False):
    """Yield a Mongod that takes writes: standalone, or the one member of a replica set."""
    if shutil.which("mongod") is None:
        pytest.skip(MISSING)
    with tempfile.TemporaryDirectory(prefix="mongod-") as folder:
        server = Mongod(Path(folder), ["--replSet=boards"] if replica_set else [])
        try:
            server.start()
            with server.client() as client:
                if replica_set:
                    members = [{"_id": 0, "host": f"127.0.0.1:{server.port}"}]
                    client.admin.command("replSetInitiate", {"_id": "boards", "members": members})
                server.wait_until(lambda: client.admin.command("hello")["isWritablePrimary"])
            yield server
        finally:
            server.kill()


@pytest.fixture(scope="session")
def mongod():
    with running_mongod() as server:
        yield server


@pytest.fixture
def mongodb_url(mongod):
    """The URL of an empty database."""
    return f"{mongod.url}/test_{uuid.uuid4().hex}"
