"""MinIO and Docker's registry on loopback. Each can be killed and started again on its data."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, Self

from agentenv_gym.errors import SetupError
from agentenv_gym.host import programs

_START_SECONDS = 600.0


class Server(ABC):
    """A server that runs during a `with` block, and keeps its data in `folder`.

    Attributes:
        host: Its address and port.
    """

    _HEALTH_PATH: str

    def __init__(self, folder: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.folder, self.host = folder, f"127.0.0.1:{probe.getsockname()[1]}"
        self.process: subprocess.Popen[bytes]

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        self.folder.mkdir(exist_ok=True)
        argv, variables = self._command()
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                argv, cwd=self.folder, env=variables, stdout=log, stderr=log
            )
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise SetupError(f"{argv[0]} did not start: {(self.folder / 'log').read_text()}")
            time.sleep(0.05)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    @abstractmethod
    def _command(self) -> tuple[list[str], dict[str, str]]:
        """Return the server's arguments and variables."""

    def _is_ready(self) -> bool:
        connection = HTTPConnection(self.host, timeout=_START_SECONDS)
        # It does not listen yet.
        with suppress(OSError, HTTPException), closing(connection):
            connection.request("GET", self._HEALTH_PATH)
            return connection.getresponse().status == 200
        return False


class S3Server(Server):
    """MinIO.

    Attributes:
        variables: What makes boto3 use it, and nothing else.
    """

    _HEALTH_PATH = "/minio/health/cluster"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://{self.host}",
            "AWS_ACCESS_KEY_ID": "local",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def _command(self) -> tuple[list[str], dict[str, str]]:
        # `make test-tools` installs it in .venv, which is this Python's folder or the one above.
        places = [f"{sys.prefix}/minio/bin", f"{sys.prefix}/../minio/bin", os.environ["PATH"]]
        if not (program := shutil.which("minio", path=os.pathsep.join(places))):
            raise SetupError("MinIO is missing. Put `minio` on PATH, or run: make test-tools")
        return [program, "server", "--quiet", "--address", self.host, "data"], {
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": self.variables["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.variables["AWS_SECRET_ACCESS_KEY"],
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }


class RegistryServer(Server):
    """Docker's registry.

    Attributes:
        config: Its configuration, which may be changed before it starts.
    """

    _HEALTH_PATH = "/"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.config: dict[str, Any] = {
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
            "http": {"addr": self.host},
        }

    def push(self, source: str, name: str, *options: str) -> str:
        """Copy an image that skopeo can read, unchanged, and return its name here."""
        skopeo = programs.require("skopeo", "push an image")
        options += "--quiet", "--all", "--preserve-digests", "--dest-tls-verify=false"
        target = f"docker://{self.host}/{name}"
        programs.run([skopeo, "copy", *options, source, target], f"push {source}")
        return f"{self.host}/{name}"

    def _command(self) -> tuple[list[str], dict[str, str]]:
        (self.folder / "config.yml").write_text(json.dumps(self.config))
        return [programs.require("docker-registry", "run a registry"), "serve", "config.yml"], {}
