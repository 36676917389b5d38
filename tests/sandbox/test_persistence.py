import io
import json
import random
import subprocess
import sys
import textwrap
import threading
import time

import pytest

from agentenv_gym import HostError, IncompatibleSnapshot, Sandbox, Snapshot, SnapshotNotFound
from agentenv_gym.sandbox.garbage import collect_cache, collect_store
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.sandbox.sandbox import as_sandbox
from agentenv_gym.sandbox.vm.bundle import Manifest
from agentenv_gym.settings import Settings
from agentenv_gym.storage.manifests.repository import Repository
from agentenv_gym.storage.stores import lease, open_store
from tests.support import ROOT, machine_of, output, python, stored


def repository(store, **settings):
    return Repository(Settings.load(store=store, **settings))


def stored_layers(store):
    return {each.key.removeprefix("layers/") for each in open_store(store).list("layers/")}


@pytest.fixture
def saving(box, store):
    """A sandbox whose snapshots go to `store`, without a template of its own there."""
    snapshot, settings = box.snapshot(), Settings.load(store=store)
    with (
        stored(snapshot).opened() as bundle,
        as_sandbox(ManagedVm(bundle, settings.node, settings.vm)) as it,
    ):
        snapshot.delete()
        yield it


@pytest.mark.conformance
def test_a_snapshot_in_s3_restores_with_an_empty_cache_after_its_taker_is_killed(box, s3, roomy):
    code = """
        import sys
        from agentenv_gym import Sandbox
        box = Sandbox.restore(sys.argv[1], store=sys.argv[2])
        box.shell("value=durable; echo disk >/file; sync; sleep 999 &")
        snapshot = box.snapshot()
        snapshot.persist()
        print(snapshot.id)
        input()
    """
    with python(code, box.snapshot().id, s3) as taker:
        name = taker.stdout.readline().strip()
        taker.kill()
    with Sandbox.restore(name, store=s3, cache_dir=roomy) as restored:
        assert output(restored, "kill -0 $! && echo $value $(</file)") == "durable disk\n"
    assert not (roomy / "system").exists()


@pytest.mark.exhaustive
def test_a_template_in_s3_is_built_once_for_all_caches(s3, new_cache, roomy):
    look = "stat -c %y /etc/hosts"
    with Sandbox(store=s3, cache_dir=new_cache) as first:
        booted_at = output(first, look)
    collect_store(repository(s3))
    with Sandbox(store=s3, cache_dir=roomy / "empty") as second:
        assert output(second, look) == booted_at


@pytest.mark.slow
def test_collection_takes_only_what_nothing_needs(saving, store, roomy):
    parent = saving.snapshot()
    assert stored_layers(store) == set()
    parent.persist()
    output(saving, "value=kept")
    child = saving.snapshot()
    child.persist()
    parent.delete()
    stored(child).delete_local_copy()
    assert 0 < collect_store(repository(store)) < 1 << 20
    with Sandbox.restore(child, cache_dir=roomy / "cache") as running:
        child.delete()
        collector = repository(store, cache_dir=roomy / "cache")
        collect_store(collector)
        assert stored_layers(store) == {
            x.stem for x in machine_of(running)._folder.glob("*.remote")
        }
        collect_cache(collector)
        assert output(running, "curl --version")
        again = running.snapshot()
        again.persist()
        assert output(running, "echo $value") == "kept\n"
        again.delete()
    assert collect_store(collector) > 50 << 20 and stored_layers(store) == set()
    assert collect_cache(collector) > 0
    assert list((roomy / "cache" / "layers").glob("?" * 64)) == []


@pytest.mark.slow
def test_a_collection_and_an_upload_never_overlook_each_other(saving, store):
    first, objects = saving.snapshot(), open_store(store)
    first.persist()
    first.delete()
    before, second = stored_layers(store), saving.snapshot()
    with lease.Lease(objects, "collection"):
        upload = threading.Thread(target=second.persist)
        upload.start()
        upload.join(2)
        assert upload.is_alive() and stored_layers(store) == before
        assert collect_store(repository(store)) < 1 << 20
    upload.join()
    with stored(second).opened() as bundle:
        assert stored_layers(store) == bundle.manifest.digests()


@pytest.mark.slow
def test_damage_in_the_store_is_named_and_never_restored(saving, store, roomy):
    snapshot, objects = saving.snapshot(), open_store(store)
    snapshot.persist()
    stored(snapshot).delete_local_copy()
    key = f"snapshots/{snapshot.id}"
    manifest = json.loads(objects.get(key))
    layer, other = f"layers/{manifest['memory'][-1]}", f"layers/{manifest['disk'][0]}"
    flipped = bytearray(objects.get(layer))
    flipped[len(flipped) // 2] ^= 1
    platform = manifest["platform"] | {"backend": "other"}
    for spoilt, contents, kind, message in [
        (layer, flipped, HostError, "is damaged: block .* fails its checksum"),
        (layer, flipped[:-600], HostError, "is damaged: it has no valid trailer"),
        (layer, objects.get(other), HostError, "do not match its name"),
        (layer, None, HostError, "is missing from the store"),
        (key, b"{", HostError, "the manifest .* is damaged"),
        (key, json.dumps(manifest | {"disk": ["../x"]}).encode(), HostError, "is damaged"),
        (key, json.dumps(manifest | {"format": 9}).encode(), IncompatibleSnapshot, "format 9"),
        (
            key,
            json.dumps(manifest | {"platform": platform}).encode(),
            IncompatibleSnapshot,
            "other",
        ),
    ]:
        original = objects.get(spoilt)
        objects.put(spoilt, io.BytesIO(contents)) if contents else objects.delete(spoilt)
        with pytest.raises(kind, match=message):
            Sandbox.restore(snapshot.id, store=store, cache_dir=roomy / "cache")
        objects.put(spoilt, io.BytesIO(original))
    Sandbox.restore(snapshot.id, store=store, cache_dir=roomy / "cache").close()


def test_collection_stops_at_a_manifest_that_it_cannot_read(store):
    objects = open_store(store)
    objects.put("layers/a", io.BytesIO(b"needed by a later release"))
    objects.put("snapshots/b", io.BytesIO(b'{"format": 99}'))
    with pytest.raises(IncompatibleSnapshot):
        collect_store(repository(store))
    assert stored_layers(store) == {"a"}


@pytest.mark.slow
def test_a_shared_snapshot_ends_with_its_owner_unless_persisted(saving, store):
    kept, dropped = saving.snapshot(), saving.snapshot()
    with lease.Lease(open_store(store), "process") as owner:
        for snapshot in kept, dropped:
            stored(snapshot).share(owner.key)
            stored(snapshot).delete_local_copy()
        collect_store(repository(store))
        kept.persist()
        assert {kept, dropped} <= set(Snapshot.list(store=store))
    with pytest.raises(SnapshotNotFound):
        Sandbox.restore(dropped)
    collect_store(repository(store))
    assert [each.key for each in open_store(store).list("snapshots/")] == [f"snapshots/{kept.id}"]


@pytest.mark.parametrize("store", ["s3"], indirect=True)
@pytest.mark.slow
def test_s3_going_away_and_coming_back(saving, store, s3_server):
    output(saving, "value=kept")
    s3_server.stop()
    try:
        snapshot = saving.snapshot()
        saving.fork(1)[0].close()
        with pytest.raises(HostError, match="cannot use the store s3://"):
            snapshot.persist()
        assert output(saving, "echo $value") == "kept\n"
    finally:
        s3_server.start()
    assert repository(store).read_all("snapshots/", Manifest) == {}
    snapshot.persist()
    assert list(repository(store).read_all("snapshots/", Manifest)) == [snapshot.id]


WORKER = """
    import itertools, sys
    from agentenv_gym import Sandbox
    from agentenv_gym.sandbox.garbage import collect_store
    from agentenv_gym.storage.manifests.repository import Repository
    from agentenv_gym.storage.stores import lease
    lease.LIFE_SECONDS = 6
    box = Sandbox.restore(sys.argv[1], store=sys.argv[2])
    print("begun")
    for number in itertools.count():
        box.shell(f"value={number}; head -c 300K /dev/urandom >/file; sync")
        snapshot = box.snapshot(labels={"value": str(number)})
        snapshot.persist()
        if number % 2:
            snapshot.delete()
            collect_store(Repository(box._vm.node))
        else:
            print(snapshot.id)
"""


@pytest.mark.parametrize("store", ["s3", "folder"], indirect=True)
@pytest.mark.exhaustive
def test_sigkill_at_random_points_loses_nothing_durable(saving, store, roomy, monkeypatch):
    monkeypatch.setattr(lease, "LIFE_SECONDS", 6)
    root, generator, durable = saving.snapshot(), random.Random(0), set()
    root.persist()
    for _ in range(3):
        with python(WORKER, root.id, store) as one, python(WORKER, root.id, store) as two:
            assert one.stdout.readline() == two.stdout.readline() == "begun\n"
            durable.add(one.stdout.readline().strip())
            for worker in one, two:
                time.sleep(generator.uniform(0, 1.5))
                assert worker.poll() is None
                worker.kill()
                durable.update(worker.stdout.read().split())
    collect_store(repository(store))
    listed = repository(store).read_all("snapshots/", Manifest)
    assert durable <= listed.keys()
    for name in listed.keys() - {root.id}:
        with Sandbox.restore(name, store=store, cache_dir=roomy / "cache") as box:
            assert output(box, "echo $value") == listed[name].labels["value"] + "\n"


@pytest.mark.slow
def test_a_full_disk(box, roomy):
    code = """
        import os, subprocess, sys
        from contextlib import suppress
        from pathlib import Path
        from agentenv_gym import AgentEnvError, Sandbox, Snapshot

        def attempt(call):
            try:
                call()
            except AgentEnvError as error:
                print(type(error).__name__, "No space" in str(error))

        small = Path(sys.argv[2])
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=900m", "small", small], check=True)
        os.environ["AGENTENV_CACHE_DIR"] = str(small / "cache")
        with Sandbox.restore(sys.argv[1]) as start:
            box = Sandbox.restore(start.snapshot(), store=small / "store")
        box.shell("value=kept; sync")
        earlier = box.snapshot()
        with suppress(OSError), open(small / "filler", "wb", buffering=0) as filler:
            while filler.write(bytes(1 << 20)):
                pass
        attempt(box.snapshot)
        attempt(earlier.persist)
        print(box.shell("echo -n $value").output)
        os.remove(small / "filler")
        later = box.snapshot()
        later.persist()
        print(os.listdir(small / "store" / "snapshots") == [later.id])
        with Sandbox.restore(later) as restored:
            print(restored.shell("echo -n $value").output)
        attempt(lambda: box.shell("dd if=/dev/zero of=/big bs=1M count=900 oflag=direct"))
    """
    snapshot = box.snapshot()
    snapshot.persist()
    command = [
        "unshare",
        "--mount",
        sys.executable,
        "-c",
        textwrap.dedent(code),
        snapshot.id,
        roomy,
    ]
    printed = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert printed == [
        "HostError True",
        "HostError True",
        "kept",
        "True",
        "kept",
        "GuestError True",
    ]
    snapshot.delete()
