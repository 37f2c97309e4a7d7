"""Writing Caffe's files. The binary ones are encoded here by hand, so that they check the parser's schema."""

import numpy as np


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, contents):
    if isinstance(contents, int):
        return varint(number << 3) + varint(contents)
    return varint(number << 3 | 2) + varint(len(contents)) + contents


def blob(array):
    """Its type picks the encoding: floats, doubles, or NVCaffe's raw halves."""
    shape = field(7, field(1, b"".join(map(varint, array.shape))))
    if array.dtype == np.float16:
        return shape + field(10, 2) + field(12, array.tobytes())
    return shape + field(8 if array.dtype == np.float64 else 5, array.tobytes())


def caffemodel(weights, *, v1=False):
    layers, name, blobs = (2, 4, 6) if v1 else (100, 1, 7)
    return b"".join(
        field(layers, field(name, own.encode()) + b"".join(field(blobs, blob(array)) for array in arrays))
        for own, arrays in weights.items()
    )


def layer(kind, bottoms, tops, parameters="", name=None):
    """It is named after its first top."""
    ends = [f'{end}: "{own}"' for end, names in (("bottom", bottoms), ("top", tops)) for own in names.split()]
    return f'layer {{ name: "{name or tops.split()[0]}" type: "{kind}" {" ".join(ends)} {parameters} }}\n'


def declared(name, *shape):
    return layer("Input", "", name, f"input_param {{ shape {{ dim: {list(shape)} }} }}")
