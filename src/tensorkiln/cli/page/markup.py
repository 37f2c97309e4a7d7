"""HTML and SVG as trees, so that text is escaped wherever it comes from."""

from __future__ import annotations

from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tensorkiln.text import printable


def tag(name: str, /, *children: Element | str | None, **attributes: object) -> Element:
    """`kind` stands for the attribute `class`. A child that is None is left out."""
    names = ("class" if key == "kind" else key for key in attributes)
    element = Element(name, dict(zip(names, (printable(str(value)) for value in attributes.values()), strict=True)))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child:
            element.text = (element.text or "") + printable(child)
    return element


def document(title: str, style: str, *body: Element | None) -> bytes:
    """It runs no script and loads nothing."""
    sheet = tag("style")
    sheet.text = style
    policy = {"http-equiv": "Content-Security-Policy", "content": "default-src 'none'; style-src 'unsafe-inline'"}
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", **policy),
        tag("meta", name="viewport", content="width=device-width"),
        tag("title", title),
        sheet,
    )
    page = tag("html", head, tag("body", *body), lang="en")
    return b"<!doctype html>\n" + ElementTree.tostring(page, "unicode", method="html").encode()
