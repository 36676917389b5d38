import hashlib
import os
import random
import subprocess

import pytest

from agentenv_gym import HostError, Sandbox
from agentenv_gym.images import catalog
from agentenv_gym.sandbox.garbage import collect_store
from agentenv_gym.sandbox.vm.client import channel
from agentenv_gym.settings import Settings
from agentenv_gym.storage import stores
from agentenv_gym.storage.helper import client, views
from agentenv_gym.storage.manifests.repository import Repository
from tests import oci
from tests.registry_server import docker_login
from tests.support import flip_a_bit, machine_of, output

MIB = 1 << 20
needs_hello = pytest.mark.skipif(not oci.HELLO.exists(), reason=f"{oci.HELLO} is absent")


def image_of(path, files, mib):
    """Return an image of random files, and what md5sum prints for each."""
    generator = random.Random(path.name)
    data = {f"data/{n}": generator.randbytes(mib * MIB) for n in range(files)}
    image = oci.layout(path, oci.busybox(), oci.layer(*map(oci.entry, data, data.values())))
    return image, [f"{hashlib.md5(each).hexdigest()}  /{name}\n" for name, each in data.items()]


@pytest.mark.conformance
@pytest.mark.slow
def test_a_vm_fetches_what_it_reads_and_a_second_one_nothing(proxy, s3, roomy, closing):
    image, sums = image_of(roomy / "image", files=16, mib=8)
    Sandbox(image, store=s3).close()
    proxy.sent = 0
    first = closing(Sandbox(image, store=s3, cache_dir=roomy / "empty"))
    assert output(first, "md5sum /data/3") == sums[3]
    assert 8 * MIB < proxy.sent < 60 * MIB
    chunks = set(os.listdir(roomy / "empty/chunks"))
    layer = catalog.named(first._vm.node, image).record().layers[1]
    second = closing(Sandbox(image, store=s3, cache_dir=roomy / "empty"))
    assert output(second, "md5sum /data/3") == sums[3]
    assert [x for x in set(os.listdir(roomy / "empty/chunks")) - chunks if layer in x] == []
    assert output(closing(first.fork(1)[0]), "md5sum /data/9") == sums[9]
    for box in first, second:
        box.close()


@pytest.mark.exhaustive
def test_images_of_ten_times_the_limit_are_used_in_turn(s3, roomy):
    limit, cache, used = 64, roomy / "small", []
    Sandbox(store=s3).close()
    for number in range(5):
        image, sums = image_of(roomy / str(number), files=16, mib=8)
        with Sandbox(image, store=s3, cache_dir=cache, cache_limit_mib=limit) as box:
            assert output(box, "md5sum /data/*") == "".join(sorted(sums, key=lambda x: x[32:]))
            used.append(int(subprocess.check_output(["du", "-skx", cache]).split()[0]) / 1024)
        if number == 0:
            first = Sandbox(image, store=s3, cache_dir=cache, cache_limit_mib=limit), sums
            only_copy = first[0].snapshot()
            first[0].close()
    assert limit / 2 < max(used) <= limit
    with Sandbox.restore(only_copy) as box:
        assert output(box, "md5sum /data/7") == first[1][7]
    only_copy.delete()


@pytest.mark.slow
def test_damage_in_the_cache_is_mended_and_in_the_store_is_an_error(s3, roomy, monkeypatch):
    # The guest's answer, with its I/O error, must not pass just because it beats the next check.
    monkeypatch.setattr(channel, "_WATCH_SECONDS", 600)
    image, sums = image_of(roomy / "image", files=2, mib=4)
    Sandbox(image, store=s3).close()
    where = {"store": s3, "cache_dir": roomy / "empty"}
    with Sandbox(image, **where) as box:
        output(box, "md5sum /data/0")
    for chunk in (roomy / "empty/chunks").iterdir():
        flip_a_bit(chunk, at=0.9999)
    with Sandbox(image, **where) as box:
        assert output(box, "md5sum /data/0") == sums[0]
    key = "layers/" + catalog.named(box._vm.node, image).record().layers[1]
    (roomy / "copy").write_bytes(stores.open_store(s3).get(key))
    flip_a_bit(roomy / "copy", at=0.75)
    with (roomy / "copy").open("rb") as damaged:
        stores.open_store(s3).put(key, damaged)
    where["cache_dir"] = roomy / "other"
    with Sandbox(image, **where) as box, pytest.raises(HostError, match="fails its checksum"):
        box.shell("md5sum /data/1")


@pytest.mark.exhaustive
def test_reads_that_wait_for_a_store_hold_up_no_other(proxy, s3, roomy):
    image, _ = image_of(roomy / "image", files=1, mib=48)
    Sandbox(image, store=s3).close()
    with Sandbox(image, store=s3, cache_dir=roomy / "empty") as box:
        shown = machine_of(box)._files.views
        with shown.paths["image"].open("rb", buffering=0) as file:
            known = file.read(4096)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            proxy.flowing.clear()
            # The kernel lets 12 such reads through by default, and holds back all later ones.
            for mib in range(8, 40, 2):
                os.posix_fadvise(file.fileno(), mib * MIB, 4096, os.POSIX_FADV_WILLNEED)
            assert os.pread(file.fileno(), 4096, 0) == known and not shown.fault()
            proxy.flowing.set()


@pytest.mark.exhaustive
def test_a_running_vm_keeps_its_layers_when_its_image_is_removed(s3, roomy):
    image, sums = image_of(roomy / "image", files=2, mib=4)
    Sandbox(image, store=s3).close()
    elsewhere = Repository(Settings.load(store=s3, cache_dir=roomy / "other"))
    with Sandbox(image, store=s3, cache_dir=roomy / "empty") as box:
        for each in (*elsewhere.store.list("images/"), *elsewhere.store.list("templates/")):
            elsewhere.store.delete(each.key)
        collect_store(elsewhere)
        assert output(box, "md5sum /data/*") == "".join(sums)
    collect_store(Repository(box._vm.node))
    assert list(elsewhere.store.list("layers/")) == []
    with Sandbox(image, store=s3) as rebuilt:
        assert output(rebuilt, "md5sum /data/*") == "".join(sums)


@pytest.mark.slow
def test_without_fuse_layers_are_downloaded_whole(roomy, monkeypatch):
    image, sums = image_of(roomy / "image", files=1, mib=4)
    Sandbox(image).close()
    monkeypatch.setattr(client, "fuse_problem", lambda: "it is absent")
    monkeypatch.setattr(views, "_caches_without_fuse", set())
    with Sandbox(image, cache_dir=roomy / "empty") as box:
        assert output(box, "md5sum /data/0") == sums[0]
        assert list(machine_of(box)._folder.glob("*.remote")) == []


@needs_hello
@pytest.mark.conformance
@pytest.mark.slow
def test_an_overlaybd_image_is_read_from_its_registry(private_registry, roomy, monkeypatch):
    name = private_registry.push(f"oci:{oci.HELLO}:latest", "hello")
    docker_login(roomy, private_registry.host)
    monkeypatch.setenv("DOCKER_CONFIG", str(roomy))
    with Sandbox(name, store=roomy / "store") as box, box.fork(1)[0] as child:
        assert "Hello from Docker!" in output(child, "/hello")
        assert hashlib.sha256(box.read_file("/hello")).hexdigest() == oci.HELLO_SHA256
    image = catalog.named(box._vm.node, name).record()
    assert list(image.foreign) == image.layers
    assert not stores.open_store(box._vm.node.store).stat(f"layers/{image.layers[0]}")


@needs_hello
@pytest.mark.slow
def test_an_overlaybd_image_on_disk_is_taken_into_the_store(roomy):
    with Sandbox(f"oci:{oci.HELLO}", store=roomy / "store") as box:
        assert hashlib.sha256(box.read_file("/hello")).hexdigest() == oci.HELLO_SHA256
