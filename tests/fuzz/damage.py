"""Ways of damaging a file. Each takes a `random.Random`."""

import io
import json
import zipfile

_ODD_VALUES = (-1, 0, 1, 2, 255, 99999, 2**31, 2**63 - 1, 2**64, -(2**63), 0.5, None, True, "", "\ud800", "\0", [], {})
_ODD_WORDS = (b"-1", b"0", b"9" * 30, b"nan", b"1e999", b"\n", b"\0", b"\xff", b":", b"=", b"[", b'"', "²٣".encode())
_HEADER_BYTES = 600


def _place(contents, rng):
    """Half are near an end, where the headers are that no checksum covers."""
    near = rng.randrange(min(len(contents), _HEADER_BYTES))
    return rng.choice([near, len(contents) - 1 - near, *[rng.randrange(len(contents))] * 2])


def cut_or_flipped(contents, rng):
    place = _place(contents, rng)
    if rng.random() < 0.25:
        return contents[:place]
    return contents[:place] + bytes([contents[place] ^ 1 << rng.randrange(8)]) + contents[place + 1 :]


def garbled(contents, rng):
    """Cut or flipped, or with a run of bytes taken out, copied from elsewhere or made an odd word."""
    if rng.random() < 0.4:
        return cut_or_flipped(contents, rng)
    place, source = _place(contents, rng), _place(contents, rng)
    new = rng.choice([b"", contents[source : source + rng.randrange(40)], rng.choice(_ODD_WORDS)])
    return contents[:place] + new + contents[place + rng.randrange(9) :]


def _fields(item):
    for key in item if isinstance(item, dict) else range(len(item)):
        yield item, key
        if isinstance(item[key], dict | list):
            yield from _fields(item[key])


def changed_json(text, rng):
    """Still JSON, with one field taken out or repeated, or given an odd value or that of another field."""
    data = json.loads(text)
    fields = list(_fields(data))
    (holder, key), way = rng.choice(fields), rng.randrange(8)
    if way == 0:
        del holder[key]
    elif way == 1 and isinstance(holder, list):
        holder.append(holder[key])
    elif way < 5:
        holder[key] = json.loads(
            json.dumps(rng.choice([own[at] for own, at in fields if type(own[at]) is type(holder[key])]))
        )
    else:
        holder[key] = rng.choice(_ODD_VALUES)
    return json.dumps(data).encode()


def with_changed_plan(engine, rng):
    """The checksums are made good."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(engine)) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            target.writestr(name, changed_json(source.read(name), rng) if name == "plan.json" else source.read(name))
    return result.getvalue()
