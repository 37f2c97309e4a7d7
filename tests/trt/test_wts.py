"""Reading tensorrtx's weights files."""

import numpy as np
import pytest

from tensorkiln.errors import ModelError
from tensorkiln.trt import wts

TEXT = "3\nconv.weight 3  3f800000 BF000000\t0\nempty 0\nbias 1\n7f800000"


@pytest.mark.parametrize(
    "contents",
    [
        TEXT.encode(),
        (TEXT + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
    ],
)
@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_reading(tmp_path, monkeypatch, contents, chunk):
    monkeypatch.setattr(wts, "_CHUNK_CHARACTERS", chunk)
    (tmp_path / "a.wts").write_bytes(contents)
    tensors = wts.read_wts(tmp_path / "a.wts")
    assert {name: array.tolist() for name, array in tensors.items()} == {
        "conv.weight": [1, -0.5, 0],
        "empty": [],
        "bias": [np.inf],
    }
    assert {array.dtype for array in tensors.values()} == {np.dtype(np.float32)}


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        (b"", "the number of tensors should come next, but it ends"),
        (b"PK\x03\x04\xff\xfe", "it is not text"),
        (b"2\na 1 0", "ends after 1 of its 2 tensors"),
        (b"1\na 99999999999 0 0", "ends after 2 of the 99999999999 elements of 'a'"),
        (b"2\na 3 0 0\nnext 1 0", "'a' has 'next' where a float32"),
        (b"1\na 1 1ffffffff", "'a' has '1ffffffff' where a float32"),
        (b"2\na 1 0 0\nnext 1 0", r"elements in '0' \(after 'a'\) should come next, but 'next' does"),
        (b"2\na 0\na 0", "two tensors named 'a'"),
        (b"1\na 0\nb 0", "goes on with 'b' after its 1 tensors"),
    ],
)
def test_damage_is_described(tmp_path, contents, complaint):
    (tmp_path / "a.wts").write_bytes(contents)
    with pytest.raises(ModelError, match=rf"a\.wts' is not a whole .*{complaint}"):
        wts.read_wts(tmp_path / "a.wts")


def test_a_missing_file(tmp_path):
    with pytest.raises(ModelError, match="can't be read: No such file"):
        wts.read_wts(tmp_path / "absent.wts")
