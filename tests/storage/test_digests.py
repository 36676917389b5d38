"""A layer that is read by range is verified against SHA-256, which a forger cannot match."""

import io
import random
import struct

import pytest

from agentenv_gym import HostError
from agentenv_gym.images.image import Image
from agentenv_gym.settings import Settings
from agentenv_gym.storage.formats import zfile
from agentenv_gym.storage.layers.stack import Stack, write_layer
from agentenv_gym.storage.manifests.repository import Repository

SIZE = 2 << 20
DATA = random.Random(0).randbytes(SIZE)


@pytest.fixture
def name(tmp_path):
    return write_layer(tmp_path, SIZE, [(0, DATA)]).name


def node(tmp_path, cache):
    return Repository(Settings.load(store=tmp_path / "store", cache_dir=tmp_path / cache))


def upload(tmp_path, name, key="images/a"):
    return node(tmp_path, "first").upload(key, Image.of([name], SIZE, {}), tmp_path, owner=None)


def read_elsewhere(tmp_path, key="images/a"):
    repository = node(tmp_path, "second")
    image = repository.read(key, Image)
    with repository.cache.temporary_folder() as folder:
        repository.lay_out(key, image, folder)
        assert list(folder.glob("*.remote"))
        return Stack.open(repository.cache, folder, image.layers).read(0, SIZE)


def split(packed):
    """Return a ZFile's blocks with their index, its table of digests, and what follows that."""
    index_offset, entries = struct.unpack_from("<QQ", packed, len(packed) - 512 + 40)
    start = index_offset + 4 * entries
    return packed[:start], packed[start : start + 32 * entries], packed[start + 32 * entries :]


def forged(tmp_path, name):
    """Return a layer with other data, whose checksums and label are all in order."""
    plain, packed = bytearray((tmp_path / name).read_bytes()), io.BytesIO()
    plain[SIZE // 2] ^= 1
    zfile.write(io.BytesIO(plain), packed, label=name.encode())
    return packed.getvalue()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("its own", "the digests of its blocks do not match its record"),
        ("the original", "block 16 does not match its SHA-256"),
        ("none", "no valid trailer"),
    ],
)
def test_a_forged_layer_is_refused(tmp_path, name, table, message):
    upload(tmp_path, name)
    stored, (blocks, own, rest) = tmp_path / "store/layers" / name, split(forged(tmp_path, name))
    tables = {"its own": own, "the original": split(stored.read_bytes())[1], "none": b""}
    stored.write_bytes(blocks + tables[table] + rest)
    with pytest.raises(HostError, match=message):
        read_elsewhere(tmp_path)


def test_a_layer_that_is_in_the_store_already_gets_its_digest_from_our_own_copy(tmp_path, name):
    first = upload(tmp_path, name)
    assert read_elsewhere(tmp_path) == DATA
    (tmp_path / "store/layers" / name).write_bytes(forged(tmp_path, name))
    assert upload(tmp_path, name, "images/b").blocks_digests == first.blocks_digests != {}


def test_a_layer_of_the_first_release_has_no_digests_and_is_still_read(tmp_path, name):
    upload(tmp_path, name)
    stored = tmp_path / "store/layers" / name
    blocks, _, rest = split(stored.read_bytes())
    stored.write_bytes(blocks + rest)
    assert upload(tmp_path, name, "images/b").blocks_digests == {}
    assert read_elsewhere(tmp_path, "images/b") == DATA
