"""S3 throttles, refuses, breaks off and goes away."""

import email.utils
import io
import math
import os
import threading
import time

import pytest

from agentenv_gym import HostError
from agentenv_gym.bench.services.proxy import DROP, SLOW_DOWN, refusal
from agentenv_gym.host import metrics
from agentenv_gym.images.image import Image
from agentenv_gym.sandbox.garbage import collect_store
from agentenv_gym.settings import Settings
from agentenv_gym.storage.local import blobs
from agentenv_gym.storage.manifests.repository import Repository
from agentenv_gym.storage.stores import lease, open_store, outages
from tests.support import failing, printed_by

REQUESTS = {
    "put": lambda store: store.put("a/b", io.BytesIO(b"data")),
    "get": lambda store: store.get("a/b"),
    "stat": lambda store: store.stat("a/b").size,
    "list": lambda store: [each.key for each in store.list("a/")],
    "delete": lambda store: store.delete("a/b"),
}


@pytest.fixture(autouse=True)
def _one_attempt(monkeypatch):
    """botocore's own retries would only slow these tests down."""
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")


def image_in(folder):
    (folder / "new").write_bytes(os.urandom(999))
    return Image.of([blobs.name_by_digest(folder / "new")], 999, {})


@pytest.mark.parametrize("reply", [SLOW_DOWN, refusal(429), DROP], ids=["503", "429", "dropped"])
def test_every_request_waits_out_an_outage_which_is_logged_and_counted(proxy, s3, reply, caplog):
    store, before, results = open_store(s3, 600), metrics.tally(), []
    for request in REQUESTS.values():
        proxy.intercept = failing(1, reply)
        results.append(request(store))
        assert len(proxy.intercept.seen) == 2
    assert results == [None, b"data", 4, ["a/b"], None] and store.get("a/b") is None
    assert metrics.tally()[outages.WAITS] == before.get(outages.WAITS, 0) + 5
    assert metrics.tally()[outages.WAIT_SECONDS] >= before.get(outages.WAIT_SECONDS, 0) + 0.5
    assert caplog.text.count(f"Waiting up to 600 s for the store {s3}") == 1


def test_past_the_limit_the_error_names_the_cause_and_the_setting(proxy, s3):
    proxy.intercept = failing(math.inf, SLOW_DOWN)
    with pytest.raises(HostError, match=r"SlowDown.*outage_timeout is 1 s"):
        open_store(s3, 1).get("a")
    assert proxy.intercept.seen[-1] - proxy.intercept.seen[0] >= 1
    proxy.mend()
    assert open_store(s3, 1).get("a") is None


@pytest.mark.parametrize("attempts", [1, 2])
def test_aws_max_attempts_is_honoured(proxy, s3, attempts, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", str(attempts))
    for name in "get", "put":
        proxy.intercept = failing(math.inf, SLOW_DOWN)
        with pytest.raises(HostError, match="SlowDown"):
            REQUESTS[name](open_store(s3))
        assert len(proxy.intercept.seen) == attempts


def test_a_403_fails_at_once_and_names_the_bucket_and_the_action(proxy, s3, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "5")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    actions = ["PutObject", "GetObject", "GetObject", "ListBucket", "DeleteObject"]
    for request, action in zip(REQUESTS.values(), actions, strict=True):
        proxy.intercept = failing(0, None)
        with pytest.raises(HostError, match=f"allow s3:{action}.* on the bucket tests"):
            request(open_store(s3, 600))
        assert len(proxy.intercept.seen) == 1


@pytest.mark.parametrize("size", [5, 9 << 20], ids=["whole", "in parts"])
def test_a_store_that_refuses_checksum_headers_works(proxy, s3, size):
    unknown = refusal(400, "<Error><Code>InvalidArgument</Code></Error>")
    proxy.intercept = failing(math.inf, unknown, "(?i)x-amz-(sdk-)?checksum|aws-chunked")
    store, data = open_store(s3), os.urandom(size)
    store.put("a", io.BytesIO(data))
    assert store.get("a") == data and proxy.intercept.seen == []


def test_an_upload_in_parts_and_a_download_that_break_off_are_made_again(proxy, s3):
    store, data = open_store(s3, 600), os.urandom(9 << 20)
    proxy.intercept = failing(1, DROP, "partNumber=2")
    store.put("a", io.BytesIO(data))
    assert len(proxy.intercept.seen) == 2
    limits = [math.inf, 1 << 20]
    proxy.intercept = lambda request: setattr(proxy, "cut_after_bytes", limits.pop())
    assert store.get("a") == data and limits == []


def test_retry_after_is_honoured_and_one_past_the_limit_is_not_waited_for(proxy, s3):
    proxy.intercept = failing(1, refusal(503, retry_after=1))
    open_store(s3, 600).get("a")
    assert proxy.intercept.seen[1] - proxy.intercept.seen[0] >= 1
    proxy.intercept = failing(1, refusal(503, retry_after=7200))
    with pytest.raises(HostError, match="asks for a pause of 7200 s, and outage_timeout is 600 s"):
        open_store(s3, 600).get("a")


def test_retry_after_may_be_a_date_or_nonsense():
    date = email.utils.formatdate(time.time() + 1000, usegmt=True)
    assert 900 < outages.retry_after({"retry-after": date}) <= 1000
    for text in "", "soon", "-5", "Thu, 01 Jan 1970 00:00:00 GMT":
        assert outages.retry_after({"retry-after": text}) == 0


@pytest.mark.slow
def test_an_upload_that_outlasts_its_lease_looks_at_its_layers_again(
    proxy, s3, tmp_path, monkeypatch
):
    monkeypatch.setattr(lease, "LIFE_SECONDS", 3)
    repository = Repository(Settings.load(store=s3, outage_timeout=600, cache_dir=tmp_path))
    image, back_at = image_in(tmp_path), []
    layer = f"layers/{image.layers[0]}"

    def go_down_before_the_record(request):
        if "images/a" in request and not back_at:
            # A collection that takes the uploader for dead would do this.
            repository.store.delete(layer)
            back_at.append(time.monotonic() + lease.LIFE_SECONDS)
        return DROP if back_at and time.monotonic() < back_at[0] else None

    proxy.intercept = go_down_before_the_record
    repository.upload("images/a", image, tmp_path, owner=None)
    assert back_at and repository.store.stat("images/a") and repository.store.stat(layer)


@pytest.mark.slow
def test_a_collection_that_outlasts_its_lease_deletes_no_more(proxy, s3, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LIFE_SECONDS", 3)
    repository = Repository(Settings.load(store=s3, outage_timeout=600, cache_dir=tmp_path))
    repository.store.put("layers/unused", io.BytesIO())
    mend = threading.Timer(lease.LIFE_SECONDS, proxy.mend)

    def go_down_at_the_first_deletion(request):
        if request.startswith("DELETE") and not mend.is_alive():
            mend.start()
        return DROP if mend.is_alive() else None

    proxy.intercept = go_down_at_the_first_deletion
    with pytest.raises(HostError, match="out of reach for too long"):
        collect_store(repository)
    mend.join()
    assert repository.store.stat("layers/unused")


@pytest.mark.parametrize(("age", "is_kept"), [(90, True), (400, False)])
def test_what_a_process_owns_outlasts_an_outage_within_the_limit(tmp_path, age, is_kept):
    where = {"store": tmp_path / "store", "cache_dir": tmp_path / "cache"}
    repository = Repository(Settings.load(outage_timeout=300, **where))
    owner, image = "leases/process/a", image_in(tmp_path)
    repository.store.put(owner, io.BytesIO())
    repository.upload("images/a", image, tmp_path, owner)
    os.utime(tmp_path / "store" / owner, (0, time.time() - age))
    assert bool(repository.read("images/a", Image)) == is_kept
    collect_store(repository)
    assert bool(repository.store.stat(f"layers/{image.layers[0]}")) == is_kept


def test_a_store_in_a_folder_waits_until_there_are_file_descriptors_again(tmp_path):
    script = """
        import io, resource, sys, threading
        from agentenv_gym.storage.stores import open_store

        store = open_store(sys.argv[1], outage_seconds=600)
        store.put("key", io.BytesIO(b"kept"))
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        threading.Timer(0.4, resource.setrlimit, (resource.RLIMIT_NOFILE, limits)).start()
        print(store.get("key").decode())
    """
    assert printed_by(script, tmp_path).strip() == "kept"
