"""A real service on loopback, and what its tests send to it."""

import io
import json
import socket
import subprocess
import tarfile
from contextlib import contextmanager
from urllib.parse import quote

import httpx2

from tests.support.running import CLI, PATIENCE, custom_model, environment, pids_in, wait_until

TOKEN = "correct-horse-battery"
PLUGIN = "--plugin", "tests.support.misbehaving_plugin"


class Served(httpx2.Client):
    """A client that knows its server's process and folder."""

    def __init__(self, url, folder, process=None, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        super().__init__(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False)
        self.url, self.process = url, process
        self.registry, self.log = folder / "registry", folder / "log"

    def upload(self, name, content=None, content_type=None, **arguments):
        headers = {"Content-Type": content_type} if content_type else {}
        return self.put(model_url(name), content=content, headers=headers, **arguments)

    def job(self, accepted):
        assert accepted.status_code == 202, accepted.text
        return self.get(f"/v1/jobs/{accepted.json()['id']}").raise_for_status().json()

    def outcome(self, accepted):
        return wait_until(lambda: (job := self.job(accepted))["finished"] and job)

    def publish(self, name, proto):
        job = self.outcome(self.upload(name, proto.SerializeToString()))
        assert job["status"] == "published", job
        return job

    def begin(self, line, *headers, body=b""):
        """A socket with a request that the test can leave half sent, or half read."""
        connection = socket.create_connection((self.base_url.host, self.base_url.port), PATIENCE)
        connection.sendall(
            "\r\n".join([f"{line} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode() + body
        )
        return connection

    def spooled(self):
        """The folders of uploads."""
        return [path for path in self.registry.glob("jobs/*/*") if path.is_dir()]


@contextmanager
def serving(folder, *flags, token=None, variables=(), **settings):
    """Keywords are keys of the table `service`."""
    variables = dict(variables) | {
        f"ONNX_INGEST_SERVICE_{key.upper()}": str(value) for key, value in settings.items()
    }
    variables |= {"ONNX_INGEST_TOKEN": token or "", "no_proxy": "*"}
    command = [*CLI, "serve", "--port", "0", "--json", "--jobs", "1", *map(str, flags)]
    with (
        open(folder / "log", "ab") as log,
        subprocess.Popen(
            command, cwd=folder, env=environment(**variables), stdout=subprocess.PIPE, stderr=log
        ) as process,
    ):
        try:
            line = process.stdout.readline()
            assert line, (folder / "log").read_text()
            with Served(json.loads(line)["url"], folder, process, token) as served:
                yield served
        finally:
            process.kill()


def block(served, folder):
    """Keeps the only worker busy until the function that is returned is called."""
    mark = folder / "mark"
    mark.unlink(missing_ok=True)
    model = custom_model(folder / "blocker.onnx", "Misbehave", how="wait", mark=str(mark))
    accepted = served.upload("blocker", model.read_bytes())
    wait_until(lambda: pids_in(mark))
    return accepted, (folder / "mark.go").touch


def model_url(ref, resource=None):
    return f"/v1/models/{quote(ref, safe='@')}" + (f"/-/{resource}" if resource else "")


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def events_of(response):
    return (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))


def tar_of(*members, mode="w"):
    """Each member is a name, its bytes, and perhaps other fields of its header."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, content, *fields in members:
            member = tarfile.TarInfo(name)
            for key, value in {"size": len(content), **dict(*fields)}.items():
                setattr(member, key, value)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def untarred(content):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}
