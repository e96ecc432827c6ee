"""Finds media that a client packed into a tool result's text, where a model would read base64 as words."""

import re
from contextlib import suppress
from typing import Any

from sseproxy.core.errors import ApiError
from sseproxy.core.jsonsize import check_size
from sseproxy.core.jsontext import as_text, loads
from sseproxy.core.model import Media, Part, Text
from sseproxy.formats.reading import attached, inline, linked

_DATA_URL = re.compile(r"data:(image/[\w.+-]+|application/pdf);base64,[\w+/=-]+", re.ASCII)
_WHERE = "a tool result"


def unpacked(part: Part) -> list[Part]:
    """The parts in a text that is one data URL, or a JSON list of some format's parts. Any other stays whole."""
    if _DATA_URL.fullmatch(part.text):
        return [linked(part.text, "", _WHERE)]
    if part.text.startswith("[") and ("base64" in part.text or '"mimeType"' in part.text):
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError, ApiError):
            check_size(part.text.encode(errors="replace"))
            parts = list(map(_part, loads(part.text)))
            if any(isinstance(each, Media) for each in parts):
                return parts
    return [part]


def _part(item: Any) -> Part:
    kind = item["type"]
    if kind in ("input_image", "image_url"):
        url = item["image_url"]
        return linked(url if isinstance(url, str) else url["url"], "image/jpeg", _WHERE)
    if kind == "input_file":
        return attached(item["file_data"], _WHERE, item.get("filename"))
    if kind in ("image", "document"):
        source = item.get("source", item)
        return inline(source.get("media_type") or source["mimeType"], source["data"], _WHERE)
    return Text(text=item["text"] if isinstance(item.get("text"), str) else as_text(item))
