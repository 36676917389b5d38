import io
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentenv_gym import HostError
from agentenv_gym.storage.stores import lease, open_store


def test_objects_go_in_and_come_out_by_range(store):
    store, data = open_store(store), os.urandom(20 << 20)
    store.put("a/big", io.BytesIO(data))
    store.put("a/empty", io.BytesIO())
    assert store.get("a/big") == data
    assert store.get("a/big", 9 << 20, 5) == data[9 << 20 :][:5]
    assert [(x.key, x.size) for x in store.list("a/")] == [("a/big", len(data)), ("a/empty", 0)]
    store.delete("a/big")
    store.delete("a/big")
    assert (store.get("a/big"), store.stat("a/big"), list(store.list("b/"))) == (None, None, [])


def test_a_write_that_breaks_off_leaves_nothing(store):
    class Broken(io.BytesIO):
        def read(self, count=-1):
            if self.tell() > 9 << 20:
                raise HostError("the source broke")
            return super().read(count)

    with pytest.raises(HostError, match="the source broke"):
        open_store(store).put("a/half", Broken(bytes(20 << 20)))
    assert open_store(store).stat("a/half") is None


@pytest.mark.slow
def test_a_listing_goes_past_one_page(s3):
    store = open_store(s3)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda number: store.put(f"a/{number}", io.BytesIO()), range(1001)))
    assert len({each.key for each in store.list("a/")}) == 1001


def test_a_missing_bucket_and_a_wrong_secret_are_named(s3, monkeypatch):
    with pytest.raises(HostError, match=r"s3://absent.*NoSuchBucket"):
        open_store("s3://absent").get("a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(HostError, match="SignatureDoesNotMatch"):
        open_store(s3).put("a", io.BytesIO())


@pytest.mark.slow
def test_exclusive_blocks_never_overlap(store):
    inside, entries = threading.Lock(), []

    def enter(number):
        with lease.exclusive(open_store(store), "work", "subject", "another thread"):
            entries.append(inside.acquire(blocking=False))
            time.sleep(0.1)
            inside.release()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(enter, range(4)))
    assert entries == [True] * 4


def test_a_lease_that_is_not_renewed_runs_out_for_both_sides(tmp_path):
    store = open_store(str(tmp_path))
    with lease.Lease(store, "a") as first, lease.Lease(store, "b") as second:
        assert second.others("a") == [first.key]
        os.utime(tmp_path / first.key, (0, 0))
        first._renewed -= lease.LIFE_SECONDS
        assert second.others("a") == []
        first._renew()
        with pytest.raises(HostError, match="out of reach for too long"):
            first.check()
