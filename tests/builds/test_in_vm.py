"""Dockerfiles, built by BuildKit in a VM."""

import logging
import secrets
import shutil
import socket

import psutil
import pytest

from agentenv_gym import InvalidArgument, InvalidTask, Sandbox
from agentenv_gym.builds import dockerfile
from agentenv_gym.builds.source import Source
from agentenv_gym.images import catalog
from agentenv_gym.settings import Settings
from tests.support import eventually, exhaustive, output, write_files, write_task

# One worker runs them all, since the others would only wait for it to save the builder.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("builder")]

MODERN = """\
# syntax=docker/dockerfile:1
ARG BASE=absent
FROM scratch AS first
COPY busybox /bin/busybox
RUN ["/bin/busybox", "--install", "-s", "/bin"]
RUN --network=none cat > /document <<'END' && echo >/left-behind
hello $there
END
FROM ${BASE}
COPY --from=first /document /
COPY --link note /note
COPY --chmod=+x run.sh /
COPY . /context
ARG WORD
RUN --mount=type=cache,target=/cache echo $WORD $FROM_BASE >/word && rm /bin/vi \\
    && mkdir -m 700 /own && chown 7:8 /own && ln /word /own/link
ENV OWN=value
WORKDIR /work
"""


@pytest.mark.conformance
def test_everyday_syntax_builds(tmp_path, image_map):
    files = {"Dockerfile": MODERN, "note": "hello\n", "run.sh": "echo ran", "a.log": "", "kept": ""}
    write_files(tmp_path, files | {".dockerignore": "*.log\n.*\n"})
    shutil.copy(shutil.which("busybox"), tmp_path)
    arguments = {"BASE": "busybox", "WORD": "given"}
    with Sandbox(tmp_path, image_map=image_map, build_args=arguments) as box:
        said = output(box, "cat /document /note /word; /run.sh; echo $OWN $FROM_BASE $WORD $PWD")
        assert said == "hello $there\nhello\ngiven yes\nran\nvalue yes /work\n"
        assert output(box, "echo /context/*").count("/context/") == 5
        assert output(box, "stat -c '%a %u:%g' /own; stat -c %h /word") == "700 7:8\n2\n"
        for path in "/left-behind", "/bin/vi", "/cache", "/context/a.log", "/.agentenv":
            assert box.run(["test", "-e", path]).exit_code == 1, path


def test_a_dockerfile_finds_nothing_of_the_host(tmp_path, image_map, monkeypatch, offline):
    secret = secrets.token_hex(8)
    monkeypatch.setenv("HOST_SECRET", secret)
    (tmp_path / "secret").write_text(secret)
    with socket.create_server(("127.0.0.1", 0)) as server:
        text = f"""
            FROM busybox
            ARG HOST_SECRET
            COPY . /context
            RUN (env; cat {tmp_path}/secret /context/link /proc/*/root{tmp_path}/secret; \\
                cat /proc/*/environ; nc 127.0.0.1 {server.getsockname()[1]}; true) >/found 2>&1
        """
        write_files(tmp_path, {"context/Dockerfile": text})
        (tmp_path / "context/link").symlink_to(tmp_path / "secret")
        with Sandbox(tmp_path / "context", image_map=image_map) as box:
            found = box.read_file("/found")
        assert secret.encode() not in found
        assert b"Connection refused" in found and b"No such file" in found
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("instruction", "settings", "message"),
    [
        (
            "RUN echo broken-$((6*7)) && exit 3",
            {},
            r"broken-42.*2 \| >>> RUN echo.*exit code: 3.*Windows line ends: start",
        ),
        exhaustive(
            "RUN sleep 9999", {"build_timeout": 20}, "over 20 s, and had come to: RUN sleep 9999"
        ),
        exhaustive("RUN fallocate -l 1000G /big", {}, "disk is full: raise build_disk_mib"),
    ],
    ids=["fails", "never ends", "fills its disk"],
)
def test_a_failed_build_says_why_and_leaves_nothing(
    instruction, settings, message, tmp_path, image_map, make
):
    def leftovers():
        vmms = {x.pid for x in psutil.Process().children() if x.name().startswith(("qemu", "fire"))}
        return vmms, dockerfile.image_of(loaded, task / "environment").exists()

    files = {"Dockerfile": f"FROM busybox\n{instruction}", "start": "#!/bin/sh\r\n"}
    task = write_task(tmp_path / "task")
    write_files(task / "environment", files)
    loaded = Settings.load(image_map=image_map, **settings)
    before = leftovers()
    with pytest.raises(InvalidTask, match=f"(?s)task 'task'.*Dockerfile.*{message}"):
        make(tasks=task, image_map=image_map, **settings).reset()
    assert eventually(lambda: leftovers() == before) and not before[1]


def test_a_base_on_the_hosts_disk_must_be_in_the_image_map(tmp_path, image_map):
    write_files(tmp_path, {"Dockerfile": f"FROM {image_map['busybox']}"})
    with pytest.raises(InvalidArgument, match=r"would read this host's files.*image_map"):
        Sandbox(tmp_path)


@pytest.mark.exhaustive
def test_first_instructions_run_once_and_their_layers_are_shared(tmp_path, image_map, caplog):
    settings, mark = Settings.load(image_map=image_map), secrets.token_hex(4)
    text = f"FROM busybox\nRUN echo {mark}-$((6*7)) | tee /shared\nCOPY own /\n"
    folders = [write_files(tmp_path / x, {"Dockerfile": text, "own": x}) for x in "ab"]
    for folder in folders:
        dockerfile.announce(settings, Source(folder))
    with caplog.at_level(logging.DEBUG, "agentenv_gym.builds"):
        first, second = (dockerfile.image_of(settings, x).record().layers for x in folders)
    assert caplog.text.count(f"{mark}-42") == 1
    assert first[:2] == second[:2] and first[2:] != second[2:]
    assert first[0] == catalog.named(settings.node, "busybox").record().layers[0]
    with Sandbox(folders[1], image_map=image_map) as box:
        assert output(box, "cat /shared /own") == f"{mark}-42\nb"
