"""Reading calibration data from iterables, NumPy files and photos."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tensorkiln.dtypes import DType
from tensorkiln.errors import BuildError
from tensorkiln.photos import IMAGENET, Preprocess
from tensorkiln.quantisation.data.batches import InputRange, read_batches


def ranged(low, typical=None, high=None, dtype=DType.FLOAT32):
    return InputRange(dtype, low, typical or low, high or typical or low)


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def read(source, preprocess=None, **inputs):
    return [batch for _, batch in read_batches(source, [inputs], preprocess and Preprocess.parse(preprocess))]


def assert_batches(batches, name, expected):
    for batch, array in zip(batches, expected, strict=True):
        assert_array_equal(batch[name], array, strict=True)


X = ranged((1, 3), (4, 3), (8, 3))
GOOD = {"x": ramp(2, 3)}


class Tensor:
    def __init__(self, device, **methods):
        self.__dlpack__ = ramp(2, 3).__dlpack__
        self.__dlpack_device__ = lambda: (device, 0)
        vars(self).update(methods)


def test_an_iterable_is_read_lazily_and_each_batch_gets_its_first_profile():
    source = ({"x": ramp(size, 3)} for size in (9, 8, 1))
    batches = read_batches(source, [{"x": X}, {"x": ranged((2, 3), (16, 3))}], None)
    assert [next(batches)[0], next(batches)[0]] == [1, 0]
    assert len(list(source)) == 1


@pytest.mark.parametrize(
    "value",
    [
        ramp(2, 3).tolist(),
        ramp(2, 3).astype(">f8"),
        ramp(2, 3).astype(DType.BFLOAT16.numpy),
        Tensor(1),
        *(Tensor(2, **{method: lambda: ramp(2, 3)}) for method in ("cpu", "get", "numpy")),
    ],
)
def test_values_become_arrays_of_the_input_type(value):
    assert_batches(read([{"x": value}], x=X), "x", [ramp(2, 3)])


def test_infinities_and_other_integer_types_are_taken():
    batches = read([{"mask": [-np.inf, 0.1], "id": np.int32(7)}], mask=ranged((2,)), id=ranged((), dtype=DType.INT64))
    assert_batches(batches, "mask", [np.float32([-np.inf, 0.1])])
    assert_batches(batches, "id", [np.int64(7)])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no calibration batches"),
        (GOOD, r"type dict.*\[\{'x': array\}\]"),
        (ramp(2, 3), "data is of type ndarray"),
        (lambda: [GOOD], "type function"),
        ([GOOD, (ramp(2, 3), 0)], "batch 2 is of type tuple"),
        ([{}], "batch 1 lacks input 'x'"),
        ([GOOD | {"label": 1}], "unknown name 'label'"),
        ([GOOD, {"x": ramp(9, 3)}], r"batch 2: input 'x' has shape \(9, 3\).*\(1, 3\) to \(8, 3\)"),
        ([{"x": ramp(3)}], r"shape \(3,\)"),
        ([GOOD, {"x": [[0, np.nan, 0]]}], "batch 2: input 'x' holds NaN"),
        ([{"x": np.zeros((1, 3), np.uint8)}], "uint8.*raw pixels"),
        ([{"x": [[1e300, 0, 0]]}], "outside the range"),
        ([{"x": [[1.0], [1.0, 2.0]]}], "'x' can't be read as numbers"),
        ([{"x": "cat"}], "'x' can't be read as numbers"),
        ([{"x": Tensor(2)}], "on a GPU"),
    ],
)
def test_bad_iterables(source, message):
    with pytest.raises(BuildError, match=message):
        read(source, x=X)


@pytest.mark.parametrize(("value", "message"), [(1.0, "no fractions"), (256, "outside"), (np.int8(-1), "outside")])
def test_integer_inputs_lose_nothing(value, message):
    with pytest.raises(BuildError, match=message):
        read([{"x": value}], x=ranged((), dtype=DType.UINT8))


def test_the_users_exceptions_are_chained():
    def generate():
        yield GOOD
        raise KeyError("lost")

    class Loader:
        def __iter__(self):
            raise KeyError("lost")

    for number, source in enumerate([Loader(), generate()], 1):
        with pytest.raises(BuildError, match=rf"batch {number}.*KeyError\('lost'\)") as caught:
            read(source, x=X)
        assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_is_regrouped(tmp_path, save, order):
    x, y = ramp(10, 3, 2), np.arange(10)
    save(tmp_path / "a.npz", y=y, x=np.asarray(x, order=order))
    inputs = {"x": ranged((1, 3, 2), (4, 3, 2)), "y": ranged((1,), (4,), dtype=DType.INT32)}
    batches = read(str(tmp_path / "a.npz"), **inputs)
    assert_batches(batches, "x", np.split(x, [4, 8]))
    assert_batches(batches, "y", np.split(y.astype(np.int32), [4, 8]))


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.BFLOAT16])
def test_a_short_batch_is_filled_for_the_first_fitting_profile(tmp_path, dtype):
    x = ramp(7, 3).astype(dtype.numpy)
    np.save(tmp_path / "a.npy", x)
    profiles = [{"x": ranged(shape, dtype=dtype)} for shape in [(2, 4), (5, 3)]]
    indices, batches = zip(*read_batches(tmp_path / "a.npy", profiles, None), strict=True)
    assert indices == (1, 1)
    assert_batches(batches, "x", [x[:5], x[[5, 6, 5, 6, 5]]])


@pytest.mark.parametrize("order", "CF")
def test_rows_may_be_whole_inputs(tmp_path, order):
    np.savez(tmp_path / "a.npz", x=np.asarray(ramp(2, 5, 3), order=order), gain=ramp(2))
    batches = read(tmp_path / "a.npz", x=X, gain=ranged(()))
    assert_batches(batches, "x", ramp(2, 5, 3))
    assert_batches(batches, "gain", ramp(2))


def test_inputs_with_no_batch_axis_are_shared_or_split_the_batches(tmp_path):
    np.savez(tmp_path / "a.npz", table=ramp(20, 2), bias=3.0, gain=[1.0] * 6 + [2.0] * 3, x=ramp(9, 3))
    batches = read(tmp_path / "a.npz", table=ranged((20, 2)), bias=ranged(()), gain=ranged(()), x=X)
    assert_batches(batches, "x", np.split(ramp(9, 3), [4, 6]))
    assert_batches(batches, "gain", np.float32([1, 1, 2]))
    assert_batches(batches, "bias", np.float32([3, 3, 3]))
    assert_batches(batches, "table", [ramp(20, 2)] * 3)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": ramp(5, 3), "y": ramp(4, 3)}, "unequal.*'x': 5, 'y': 4"),
        ({"x": ramp(5, 3), "arr_0": ramp(5, 3)}, "lacks input 'y' and has the unknown name 'arr_0'"),
        ({"x": ramp(5, 3), "y": ramp(5, 2)}, r"a.npz'\): input 'y' has shape \(5, 2\)"),
        ({"x": ramp(5, 3), "y": ramp(5, 1, 1, 3)}, r"'y' has shape \(5, 1, 1, 3\)"),
        ({"x": ramp(5, 3), "y": np.where(ramp(5, 3) == 14, np.nan, 0)}, r"batch 2 \(.*a.npz'\): input 'y' holds NaN"),
        ({"x": ramp(0, 3), "y": ramp(0, 3)}, "no calibration batches"),
        ({"x": ramp(1, 3), "y": np.array([{}])}, "pickled"),
    ],
)
def test_bad_arrays(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(BuildError, match=message):
        read(tmp_path / "a.npz", x=X, y=X)


@pytest.mark.parametrize(("save", "order"), [(np.savez, "C"), (np.savez_compressed, "C"), (np.savez, "F")])
def test_memory_does_not_grow_with_the_file(tmp_path, save, order):
    def peak_bytes(rows):
        save(tmp_path / "a.npz", x=np.ones((rows, 16384), np.float32, order=order))
        tracemalloc.start()
        try:
            batches = read_batches(tmp_path / "a.npz", [{"x": ranged((4, 16384))}], None)
            assert sum(int(batch["x"].sum()) for _, batch in batches) == rows * 16384
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(512) < peak_bytes(64) + 2**19 < 2**23  # Files of 32 and 4 MiB.


def test_a_folder_groups_neighbours_of_equal_shape(tmp_path):
    for name in ("b", ".hidden"):
        (tmp_path / name).mkdir()
    (tmp_path / "b/circle").symlink_to(tmp_path)
    (tmp_path / "notes.txt").touch()
    x = ramp(5, 3)
    for name, array in {"c": ramp(2), "b/1": x[1:], "a": x[0], ".d": x, ".hidden/e": x}.items():
        np.save(tmp_path / f"{name}.npy", array)
    np.savez(tmp_path / "d.npz", x=ramp(2) + 2)
    assert_batches(read(tmp_path, x=ranged((1, 1), (4, 3))), "x", [x[:4], x[4:], ramp(2, 2)])


def test_unreadable_files_are_named_and_skipped(tmp_path, caplog):
    np.save(tmp_path / "short.npy", ramp(9, 3))
    np.savez(tmp_path / "flipped.npz", x=ramp(4000, 3))
    for name, damage in {
        "short.npy": lambda data: data[:-1],
        "flipped.npz": lambda d: d[:40000] + b"?" + d[40001:],
    }.items():
        (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    (tmp_path / "empty.npy").touch()
    (tmp_path / "text.npz").write_text("text")
    with pytest.raises(BuildError, match="no readable samples"):
        read(tmp_path, x=X)
    for message, name in zip(caplog.messages, ["empty.npy", "flipped.npz", "short.npy", "text.npz"], strict=True):
        assert name in message
    with pytest.raises(BuildError, match=r"short.npy.*cut short"):
        read(tmp_path / "short.npy", x=X)
    np.save(tmp_path / "good.npy", ramp(2, 3))
    with pytest.raises(BuildError, match=r"more than a tenth unreadable: 4 of its 5 files.*empty.npy"):
        read(tmp_path, x=X)
    for number in range(35):
        np.save(tmp_path / f"good{number}.npy", ramp(2, 3))
    assert_batches(read(tmp_path, x=X), "x", [np.tile(ramp(2, 3), (2, 1))] * 18)


PHOTO = ranged((1, 3, 4, 4))


@pytest.mark.parametrize(
    ("names", "preprocess", "inputs", "message"),
    [
        ([], None, {"x": X}, "no files to use"),
        (["a.npy", "b.png"], None, {"x": X}, r"mixes photos.*b.png.*a.npy"),
        (["a.npy"], None, {"x": X, "y": X}, "holds one array"),
        (["a.npy"], "rgb", {"x": PHOTO}, "only for photos"),
        (["a.png"], None, {"x": PHOTO}, f"preprocess={IMAGENET!r}"),
        (["a.png"], "rgb", {"x": PHOTO, "y": X}, "fill one input"),
        (["a.png"], "rgb", {"x": X}, "NCHW or NHWC"),
        (["a.png"], "rgb", {"x": ranged((1, 4, 4, 4))}, "1 or 3 channels"),
        (["a.png"], "rgb", {"x": ranged((1, 3, 4, 4), dtype=DType.INT32)}, "float or uint8"),
        (["a.png"], "scale=2", {"x": ranged((1, 3, 4, 4), dtype=DType.UINT8)}, "Leave out scale"),
        (["a.png"], IMAGENET, {"x": ranged((1, 1, 4, 4))}, "one channel"),
    ],
)
def test_bad_folders(tmp_path, names, preprocess, inputs, message):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(BuildError, match=message):
        read(tmp_path, preprocess, **inputs)


def test_missing_paths_and_needless_preprocess(tmp_path):
    for path in (tmp_path / "missing", ""):
        with pytest.raises(BuildError, match="no such file"):
            read(path, x=X)
    with pytest.raises(BuildError, match="only for photos"):
        read([GOOD], "rgb", x=X)


def test_parsing_preprocess():
    assert Preprocess.parse("resize") == Preprocess()
    expected = Preprocess("crop", 0.875, order="bgr", scale=1 / 127.5, mean=(1, 0, -3), std=(2,))
    assert Preprocess.parse("crop=224/256, BGR,scale=1/127.5,mean=1:0:-3,std=2") == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        "blur",
        "crop=2",
        "crop=",
        "crop,resize",
        "rgb=1",
        "letterbox=256",
        "scale=1/0",
        "mean=1:2",
        "mean=nan",
        "std=0",
    ],
)
def test_bad_preprocess(text):
    with pytest.raises(BuildError, match=IMAGENET):
        Preprocess.parse(text)


def photo(folder, image, preprocess, shape, name="a.png", **options):
    """A photo as a uint8 NHWC input."""
    image.save(folder / name, **options)
    [batch] = read(folder, preprocess, x=ranged((1, *shape), dtype=DType.UINT8))
    return batch["x"][0]


def test_photos_are_normalised_in_the_output_order(tmp_path, caplog):
    pixels = np.random.default_rng(0).integers(0, 256, (27, 4, 5, 3), np.uint8)
    for name, array in zip(["a.png", "b.PNG", *(f"c{number}.png" for number in range(10, 35))], pixels, strict=True):
        Image.fromarray(array).save(tmp_path / name)
    for name in ("short.jpg", "short.png"):
        Image.effect_noise((64, 64), 50).save(tmp_path / name)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:1000])
    (tmp_path / "text.jpeg").write_text("text")
    x = ranged((1, 3, 2, 2), (2, 3, 4, 5), (4, 3, 8, 8))
    batches = [batch["x"] for batch in read(tmp_path, "bgr,scale=1/255,mean=.1:.2:.3,std=2:4:8", x=x)]
    assert [(len(batch), batch.dtype) for batch in batches] == [(2, np.float32)] * 13 + [(1, np.float32)]
    expected = (pixels[..., ::-1] / 255 - [0.1, 0.2, 0.3]) / [2, 4, 8]
    assert_allclose(np.concatenate(batches), expected.transpose(0, 3, 1, 2), atol=1e-7)
    for message, name in zip(caplog.messages, ["short.jpg", "short.png", "text.jpeg"], strict=True):
        assert name in message


def test_photos_are_whatever_pillow_reads_in_subfolders_too(tmp_path, caplog):
    names = ["a.webp", "b.bmp", "c/d.tiff", "c/e/f.ppm", "g.gif", "h.tga", "i.jfif", "no suffix", "odd.001"]
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        options = {"format": "PNG"} if number > 6 else {"lossless": True, "quality": 100}
        Image.new("L", (4, 4), 20 * number).save(tmp_path / name, **options)
    (tmp_path / "labels.txt").write_text("0 0.5 0.5 0.1 0.1")
    assert [batch["x"].mean() for batch in read(tmp_path, "rgb", x=PHOTO)] == list(range(0, 180, 20))
    (message,) = caplog.messages
    assert "labels.txt" in message


@pytest.mark.parametrize("name", ["broken.webp", "phone.HEIC"])
def test_more_than_a_tenth_of_the_photos_must_not_be_unreadable(name, tmp_path):
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic")
    for number in range(9):
        Image.new("RGB", (4, 4)).save(tmp_path / f"{number}.png")
    assert len(read(tmp_path, "rgb", x=PHOTO)) == 9
    (tmp_path / "0.png").unlink()
    with pytest.raises(BuildError, match=f"1 of its 9 files can't be read.*{name}"):
        read(tmp_path, "rgb", x=PHOTO)


def test_pixels_of_no_known_range_are_not_clipped(tmp_path):
    Image.new("F", (4, 4), 1000.0).save(tmp_path / "a.tiff")
    with pytest.raises(BuildError, match="not from 0 to 255"):
        read(tmp_path / "a.tiff", "rgb", x=PHOTO)


@pytest.mark.parametrize("tall", [False, True])
def test_ways_to_fit_a_photo(tmp_path, tall):
    def fitted(preprocess, height, width):
        image = Image.fromarray(pixels.T if tall else pixels)
        result = photo(tmp_path, image, preprocess, (width, height, 1) if tall else (height, width, 1))[..., 0]
        return result.T if tall else result

    pixels = np.arange(128, dtype=np.uint8).reshape(8, 16) * 2
    assert_allclose(fitted("resize", 8, 8), pixels.reshape(8, 8, 2).mean(2), atol=1)
    assert_array_equal(fitted("crop", 8, 8), pixels[:, 4:12])
    assert_array_equal(fitted("crop=0.5", 4, 4), pixels[2:6, 6:10])
    assert_array_equal(fitted("letterbox", 16, 16), np.pad(pixels, [(4, 4), (0, 0)], constant_values=114))
    assert_array_equal(fitted("letterbox=0", 8, 8), np.pad(fitted("resize", 4, 8), [(2, 2), (0, 0)]))


def test_exif_orientation(tmp_path):
    pixels = np.arange(8, dtype=np.uint8).reshape(2, 4)
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to view.
    assert_array_equal(
        photo(tmp_path, Image.fromarray(pixels), "resize", (4, 2, 1), exif=exif)[..., 0], np.rot90(pixels, -1)
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("mode", "colour", "options", "expected"),
    [
        ("L", 90, {}, (90, 90, 90)),
        ("I;16", 90 * 257, {}, (90, 90, 90)),
        ("F", 90 / 255, {"name": "a.tiff"}, (90, 90, 90)),
        ("F", 90.0, {"name": "a.tiff"}, (90, 90, 90)),
        ("P", (200, 100, 50), {"transparency": b"\x80"}, (200, 100, 50)),
        ("RGBA", (200, 100, 50, 128), {}, (200, 100, 50)),
        ("CMYK", (55, 155, 205, 0), {"name": "a.JPG", "quality": 100}, (200, 100, 50)),
    ],
)
def test_colour_modes(tmp_path, mode, colour, options, expected):
    pixels = photo(tmp_path, Image.new(mode, (8, 8), colour), "rgb", (4, 4, 3), **options)
    assert_array_equal(pixels, np.broadcast_to(expected, (4, 4, 3)))
