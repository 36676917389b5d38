import logging
import os
import secrets
import tarfile
import tempfile
from pathlib import Path

import pytest

from agentenv_gym import InvalidArgument, InvalidTask, Sandbox
from agentenv_gym.builds import dockerfile
from agentenv_gym.images import catalog, reference
from agentenv_gym.settings import Settings
from agentenv_gym.storage.stores import open_store
from tests import oci
from tests.registry_server import RegistryServer, docker_login
from tests.support import SEPARATE, flip_a_bit, needs_root, output, printed_by, slow, write_task

TEST = 'test "$(cat /app/answer)" = done; echo $((!$?)) >/logs/verifier/reward.txt'
UNPADDED = oci.layer(oci.entry("last", b"whole"))[: 512 + len("whole")]
DOCKERFILE = """
FROM base:1 AS first
RUN echo built >/made && echo >/left-behind
FROM base:1
COPY --from=first /made /made
COPY note /note
"""


@pytest.fixture(params=["registry", "layout", "archive"])
def publish(request, registry, tmp_path):
    def publish(*layers):
        source = oci.layout(tmp_path / "layout", *layers, Labels={"for": request.param})
        if request.param == "registry":
            return registry.push(source, f"image:{secrets.token_hex(4)}")
        return source if request.param == "layout" else oci.archive(source, tmp_path / "saved.tar")

    return publish


def task_on(image, path, toml="", **files):
    named = f'docker_image = "{image}"' if image else ""
    return write_task(path / "task", f"{SEPARATE}[environment]\n{named}\n{toml}", TEST, **files)


def play_with_a_fork(env, closing):
    env.reset()
    env.step("word=done; mkdir -p /app")
    child = closing(env.unwrapped.fork(1)[0])
    child.step("echo $word >/app/answer")
    assert (child.step("submit")[1], env.step("submit")[1]) == (1.0, 0.0)


def pulled(name, **settings):
    return catalog.named(Settings.load(**settings), name).record()


@pytest.mark.parametrize("base", [slow(oci.debian), oci.busybox])
def test_an_image_runs_an_episode_with_a_fork(base, publish, tmp_path, make, closing):
    play_with_a_fork(make(tasks=task_on(publish(base()), tmp_path)), closing)


@needs_root
@pytest.mark.exhaustive
def test_two_stages_that_the_host_built_run_an_episode_with_a_fork(
    publish, tmp_path, make, closing
):
    files = {"environment/Dockerfile": DOCKERFILE, "environment/note": "copied\n"}
    image_map = {"base:1": publish(oci.busybox())}
    env = make(tasks=task_on("", tmp_path, **files), image_map=image_map, builder="host")
    play_with_a_fork(env, closing)
    assert (
        env.unwrapped.sandbox.run("cat /made /note /left-behind 2>&-").output == "built\ncopied\n"
    )


@needs_root
def test_a_host_build_is_cached_by_its_context_and_shares_its_base(registry, tmp_path):
    base = registry.push(oci.layout(tmp_path / "base", oci.busybox()), "mirror/library/base:1")
    settings = Settings.load(image_map={"docker.io/": f"{registry.host}/mirror/"}, builder="host")
    images = []
    for name, note in ("a", "one"), ("b", "one"), ("c", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "Dockerfile").write_text(DOCKERFILE)
        (tmp_path / name / "note").write_text(note)
        images.append(dockerfile.image_of(settings, tmp_path / name).record())
    assert images[0] == images[1] != images[2]
    assert {image.layers[0] for image in images} == {pulled(base).layers[0]}


@needs_root
def test_a_failing_run_line_of_a_host_build_is_shown(registry, tmp_path, make):
    base = registry.push(oci.layout(tmp_path / "base", oci.busybox()), "failing:1")
    files = {"environment/Dockerfile": f"FROM {base}\nRUN echo broken-$((6*7)) && exit 3\n"}
    files["environment/start"] = "#!/bin/sh\r\n"
    with pytest.raises(
        InvalidTask,
        match=r"(?s)task 'task'.*Dockerfile.*broken-42.*exit status 3.*Windows line ends: start",
    ):
        make(tasks=task_on("", tmp_path, **files), builder="host").reset()


@pytest.mark.slow
def test_env_workdir_user_and_entrypoint_apply(tmp_path):
    accounts = oci.layer(
        oci.entry("etc/passwd", b"app:x:1000:1000::/home/app:/bin/sh\n"),
        oci.link("etc/hosts", "/nowhere/at/all"),
        oci.entry("srv/index.html", b"served\n"),
    )
    start = ["sh", "-c", 'sleep 2; exec httpd -f -p 8080 -h "$0"']
    config = {"Env": ["A=b=c"], "WorkingDir": "/work", "User": "app", "Entrypoint": start}
    with Sandbox(oci.layout(tmp_path, oci.busybox(), accounts, Cmd=["/srv"], **config)) as box:
        script = "echo $A $PWD $HOME; id -u; touch mine; wget -qO- localhost:8080"
        assert (
            output(box, script) == box.run(script).output == "b=c /work /home/app\n1000\nserved\n"
        )
        assert box.run("id -u", user="0").output == "0\n"


@pytest.mark.slow
def test_an_entrypoint_that_fails_is_reported(tmp_path, caplog):
    image = oci.layout(tmp_path / "a", oci.busybox(), Entrypoint=["sh", "-c", "echo why; exit 2"])
    Sandbox(image, store=tmp_path / "store").close()
    assert "exited with 2: 'why" in caplog.text
    with pytest.raises(InvalidArgument, match=r"ENTRYPOINT \['/absent'\].*No such file"):
        Sandbox(oci.layout(tmp_path / "b", oci.busybox(), Entrypoint=["/absent"]))


def test_a_login_and_an_index_of_platforms(private_registry, tmp_path, monkeypatch):
    source = oci.layout(tmp_path / "a", oci.busybox(), platforms=("arm64", "amd64"), Env=["X=1"])
    name = private_registry.push(source, "several:1")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    for password in "", "wrong":
        docker_login(tmp_path, private_registry.host, password)
        with pytest.raises(InvalidArgument, match=f"run: skopeo login {private_registry.host}"):
            pulled(name)
    docker_login(tmp_path, private_registry.host)
    assert pulled(name) == pulled(source)


def test_a_tag_means_one_image_for_a_whole_run(tmp_path, monkeypatch, offline, caplog):
    def push(version):
        return server.push(oci.layout(tmp_path / version, Env=[f"V={version}"]), "moving:1")

    def version(run):
        monkeypatch.setattr(catalog, "run_id", run)
        monkeypatch.setattr(catalog, "_answers", {})
        return pulled(name).startup.env["V"]

    with RegistryServer(tmp_path) as server:
        name = push("old")
        assert version("first") == "old"
        push("new")
        assert (version("first"), version("second")) == ("old", "new")
    with caplog.at_level(logging.WARNING):
        assert version("third") == "new"
    assert "meant last time" in caplog.text


@pytest.mark.slow
def test_all_actors_see_one_image_although_its_tag_moves(registry, tmp_path, make_vec):
    def push(version):
        return registry.push(
            oci.layout(tmp_path / version, oci.busybox(), Env=[f"V={version}"]), "moves"
        )

    envs = make_vec(2, tasks=task_on(push("old"), tmp_path), vms_per_actor=1)
    for slot in 0, 1:
        envs.send_reset([slot])
        envs.recv()
        push("new")
    assert list(envs.step(["echo $V"] * 2)[0]) == ["old\n"] * 2


def test_wrong_images_are_named_and_leave_nothing_behind(registry, tmp_path):
    def spoilt(name, spoil):
        data = oci.layer(oci.entry("file", secrets.token_bytes(9999)))
        source = oci.layout(tmp_path / name, data)
        pushed = registry.push(source, name)
        spoil(registry.blob(oci.digest(data)))
        spoil(tmp_path / name / "blobs/sha256" / oci.digest(data)[7:])
        return pushed, source

    def image(name, *entries, **options):
        return oci.layout(tmp_path / name, oci.layer(*entries), **options)

    arm = image("arm", platforms=["arm64"])
    where = {"store": tmp_path / "store", "cache_dir": tmp_path / "cache"}
    for names, message in [
        ([f"{registry.host}/absent:1"], "absent:1: .*manifest unknown"),
        ([f"oci:{tmp_path}/arm:other", f"docker-archive:{tmp_path}/none"], "other|No such file"),
        (["Upper:1", "a b", "", 5], "not an image's name|must be a str"),
        ([arm, registry.push(arm, "arm")], "is for linux/arm64, not linux/amd64"),
        ([registry.push(image("two", platforms=["arm64", "s390x"]), "two")], "arm64, linux/s390x"),
        (spoilt("altered", flip_a_bit), "(?i)digest"),
        (spoilt("cut", lambda path: path.write_bytes(path.read_bytes()[:999])), "(?i)digest|size"),
        ([image("up", oci.entry("a/../../escape"))], "'a/../../escape' points outside the root"),
        ([image("hard", oci.link("a", "../etc/passwd", b"1"))], "points outside the root"),
        ([image("loop", oci.link("a", "a"), oci.entry("a/b"))], "form a loop"),
        ([oci.layout(tmp_path / "short", UNPADDED[:-1])], "its layer .*: unexpected end of data"),
        ([oci.layout(tmp_path / "junk", b"not a tar file" * 99)], "its layer .*: invalid header"),
    ]:
        for name in names:
            with pytest.raises(InvalidArgument, match=message):
                pulled(name, **where)
    store = open_store(str(where["store"]))
    assert [*store.list("images/"), *store.list("layers/")] == []
    assert list(where["cache_dir"].glob("scratch/*/*")) == []


@needs_root
def test_a_user_who_is_not_root_converts_an_image_to_the_same_layers(registry):
    code = """
    import os, sys
    from agentenv_gym.images import catalog
    from agentenv_gym.settings import Settings

    def convert(place):
        settings = Settings.load(store=f"{place}/store", cache_dir=f"{place}/cache")
        print(catalog.named(settings, sys.argv[2]).record().layers)

    # This also imports all that is needed, from folders that another user may be unable to read.
    convert(f"{sys.argv[1]}/root")
    catalog._answers.clear()
    os.setgroups([])
    os.setgid(65534)
    os.setuid(65534)
    convert(f"{sys.argv[1]}/nobody")
    """
    entries = [
        oci.folder("closed", 0o000),
        oci.entry("closed/secret", b"kept", mode=0o000, uid=1234, gid=5678),
        oci.entry("ping", mode=0o4755, xattrs={"security.capability": bytes(20)}),
        oci.entry("null", kind=tarfile.CHRTYPE, devmajor=1, devminor=3),
    ]
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o777)
        name = registry.push(oci.layout(Path(home, "image"), oci.layer(*entries)), "privileged")
        as_root, as_nobody = printed_by(code, home, name, HOME=home, XDG_RUNTIME_DIR=home).split(
            "\n"
        )
        assert as_root == as_nobody
        assert {x.stat().st_uid for x in Path(home, "nobody/store/layers").iterdir()} == {65534}


@pytest.mark.slow
def test_a_layer_may_stop_at_the_end_of_its_last_file(tmp_path):
    with Sandbox(image=oci.layout(tmp_path, oci.busybox(), UNPADDED)) as box:
        assert box.read_file("/last") == b"whole"


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("python", "docker.io/library/python:latest"),
        ("index.docker.io/org/tool:1", "mirror.test/org/tool:1"),
        ("org/tool:2", "localhost:5000/stand-in:latest"),
        (f"ghcr.io/a/b:1@sha256:{'0' * 64}", f"near.test/c/b@sha256:{'0' * 64}"),
        ("ghcr.io/ab/c", "far.test/ab/c:latest"),
    ],
)
def test_names_and_the_image_map(name, meaning):
    image_map = {
        "docker.io/org/tool:2": "localhost:5000/stand-in",
        "org/": "mirror.test/org",
        "ghcr.io/": "far.test/",
        "ghcr.io/a/": "near.test/c/",
    }
    assert str(reference.mapped(reference.parse(name), image_map)) == meaning
