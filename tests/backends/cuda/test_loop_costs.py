"""The cost model's first picks for norms, reductions and transposes, where a wrong one is several times slower."""

import fnmatch

import numpy as np
import pytest

from tensorkiln.backends.cuda.arch import ARCHITECTURES
from tensorkiln.backends.cuda.backend import CudaBackend
from tests.backends.cuda.test_split_reductions import group_norm
from tests.support import real_sizes

BACKEND = CudaBackend(ARCHITECTURES[90])


def half(net, *shape):
    return net.input(*shape, dtype=np.float16)


def favourite(make):
    *_, kernel = real_sizes.kernels_of(make, BACKEND)
    return min(BACKEND.tactics(kernel).others, key=lambda tactic: tactic.estimate_us())


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda net: net.Softmax(half(net, 4, 256, 32768), axis=1), "rows-[36][24]x256-w?"),
        (lambda net: net.Softmax(half(net, 4, 1 << 21, 4), axis=1), "rows-4x*-split"),
        (lambda net: net.ArgMax(half(net, 1 << 17, 256), axis=1), "rows-*x256-w?"),
        (lambda net: net.ReduceMean(half(net, 1, 3136, 144), [1]), "*-split"),
        (lambda net: group_norm(net, 64, 1, (224, 224)), "*-split"),
        (lambda net: group_norm(net, 8192, 2048, (32, 32)), "groups-*"),
    ],
)
def test_reductions_read_whole_sectors_on_every_sm(make, settings):
    assert fnmatch.fnmatch(favourite(make).settings, settings)


def test_a_transposing_tile_has_its_rows_along_the_channels():
    def make(net):
        return net.Pad(net.Transpose(half(net, 4, 200, 300, 24), perm=[0, 3, 1, 2]), [0, 0, 1, 1] * 2)

    assert [axis.extent for axis in favourite(make).kernel.axes] == [4, 202, 24, 302]
