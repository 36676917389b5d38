import hashlib
import io
import subprocess
import tarfile
from contextlib import suppress
from unittest.mock import Mock

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from agentenv_gym import HostError
from agentenv_gym.host import programs
from agentenv_gym.storage.formats import sparse, zfile
from agentenv_gym.storage.formats.lsmt import Layer, LocalFile
from agentenv_gym.storage.layers.stack import Stack
from tests import oci

HELLO = oci.HELLO / "blobs/sha256"
algorithms = st.sampled_from(zfile.Algorithm)


def compressed(data, algorithm, block=64):
    target = io.BytesIO()
    zfile.write(io.BytesIO(data), target, algorithm, block)
    return target.getvalue()


def reader(packed, fetched=None):
    def fetch(offset, count):
        if fetched is not None:
            fetched.append(count)
        return packed[offset : offset + count]

    return zfile.Reader(fetch, len(packed), "x")


@given(st.binary(max_size=400), algorithms, st.integers(0, 450), st.integers(0, 450))
def test_any_range_reads_back(data, algorithm, offset, count):
    packed = reader(compressed(data, algorithm))
    assert packed.read(offset, count) == data[offset : offset + count]
    assert b"".join(packed) == data


@given(st.binary(min_size=1, max_size=200), algorithms, st.data())
def test_a_flipped_bit_is_an_error_or_harmless(data, algorithm, draw):
    packed = bytearray(compressed(data, algorithm))
    packed[draw.draw(st.integers(512, len(packed) - 416))] ^= 1 << draw.draw(st.integers(0, 7))
    with suppress(HostError):
        assert b"".join(reader(bytes(packed))) == data


def test_a_block_that_claims_to_be_huge_is_refused_before_it_is_unpacked(monkeypatch):
    bomb = zstandard.compress(bytes(1 << 24))
    monkeypatch.setattr(zstandard, "ZstdCompressor", lambda level: Mock(compress=lambda _: bomb))
    with pytest.raises(HostError, match="block 0 does not decompress"):
        reader(compressed(b"x", zfile.Algorithm.ZSTD)).read(0, 1)


def test_a_read_fetches_only_its_own_blocks():
    fetched = []
    packed = reader(compressed(bytes(range(256)) * 4096, zfile.Algorithm.LZ4, 4096), fetched)
    assert packed.read(500_000, 2) == bytes([32, 33])
    assert sum(fetched) < 4096


@pytest.mark.skipif(not HELLO.exists(), reason=f"the sample image {HELLO} is absent")
def test_a_layer_that_overlaybd_itself_wrote(tmp_path):
    with tarfile.open(max(HELLO.iterdir(), key=lambda path: path.stat().st_size)) as tar:
        packed = tar.extractfile("overlaybd.commit").read()
    (tmp_path / "layer").write_bytes(b"".join(reader(packed)))
    stack = Stack([Layer(LocalFile(tmp_path / "layer"))])
    sparse.write(tmp_path / "disk", stack.pieces(), size=stack.size)
    command = [programs.locate("debugfs"), "-R", "cat /hello", tmp_path / "disk"]
    hello = subprocess.check_output(command, stderr=subprocess.DEVNULL)
    assert stack.size == 64 << 30
    assert hashlib.sha256(hello).hexdigest() == oci.HELLO_SHA256


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 150)), max_size=8), algorithms)
def test_a_read_is_right_whatever_was_read_before(ranges, algorithm):
    data = bytes(range(256))
    packed = reader(compressed(data, algorithm))
    assert [packed.read(*each) for each in ranges] == [data[at : at + n] for at, n in ranges]


def test_short_reads_in_a_row_fetch_each_block_once():
    fetched = []
    packed = reader(compressed(bytes(range(256)), zfile.Algorithm.ZSTD), fetched)
    fetched.clear()
    assert b"".join(packed.read(at, 8) for at in range(0, 256, 8)) == bytes(range(256))
    assert len(fetched) == 4
