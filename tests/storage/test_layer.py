import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentenv_gym import HostError
from agentenv_gym.storage import layer, sparse

SECTORS = 64
sectors = st.dictionaries(st.integers(0, SECTORS - 1), st.sampled_from([0, 0, 1, 255]))


@given(sectors)
def test_a_layer_gives_back_what_was_written_zeros_included(tmp_path_factory, contents):
    path = tmp_path_factory.mktemp("layer") / "layer"
    pieces = [(512 * sector, bytes([byte]) * 512) for sector, byte in sorted(contents.items())]
    layer.write(path, 512 * SECTORS, pieces)
    assert list(layer.read(path)) == pieces


def test_a_sparse_file_survives_packing_and_copying(tmp_path):
    pieces = [(0, b"a" * 4096), (1 << 20, bytes(4096)), (1 << 33, b"z" * (9 << 20))]
    sparse.write(tmp_path / "a", pieces, size=1 << 34)
    layer.pack(tmp_path / "a", tmp_path / "layer")
    layer.unpack(tmp_path / "layer", tmp_path / "b")
    sparse.copy(tmp_path / "b", tmp_path / "c")
    assert list(sparse.read(tmp_path / "c")) == list(sparse.read(tmp_path / "a"))
    assert (tmp_path / "c").stat().st_size == 1 << 34
    assert (tmp_path / "c").stat().st_blocks * 512 < 10 << 20


@pytest.mark.parametrize("kept", [0, 4096, -1])
def test_a_truncated_layer_is_refused(tmp_path, kept):
    path = tmp_path / "layer"
    layer.write(path, 1 << 20, [(0, b"a" * 8192)])
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(HostError, match="damaged"):
        list(layer.read(path))
