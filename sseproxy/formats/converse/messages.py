"""A conversation's turns as Converse messages."""

from itertools import count

from sseproxy.core.jsontext import Json, present
from sseproxy.core.model import Call, Media, Message, Part, Result, Thinking, text_of
from sseproxy.formats.converse.families import Family
from sseproxy.formats.reading import arguments_of, untranslatable

_OPENING = "(The conversation begins.)"
_GO_ON = "(The results have come.)"
_NO_OUTPUT = "(No output.)"
_ATTACHED = "(See the attachment.)"
_FORMATS = {  # by media type; the part of a type before its slash names the block, and any other is a document
    "image/png": "png",
    "image/jpeg": "jpeg",
    "image/jpg": "jpeg",
    "image/gif": "gif",
    "image/webp": "webp",
    "video/mp4": "mp4",
    "video/mpeg": "mpeg",
    "video/quicktime": "mov",
    "video/webm": "webm",
    "video/x-matroska": "mkv",
    "audio/aac": "aac",
    "audio/flac": "flac",
    "audio/mp3": "mp3",
    "audio/mpeg": "mp3",
    "audio/ogg": "ogg",
    "audio/wav": "wav",
    "application/pdf": "pdf",
    "application/msword": "doc",
    "application/vnd.ms-excel": "xls",
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": "xlsx",
    "application/vnd.openxmlformats-officedocument.wordprocessingml.document": "docx",
}


class MessageWriter:
    """Without `has_tools`, past calls and results become text, since Converse refuses their blocks then."""

    def __init__(self, family: Family, has_tools: bool) -> None:
        self._family, self._has_tools = family, has_tools
        self._documents = count(1)

    def messages(self, turns: list[Message]) -> list[Json]:
        messages: list[Json] = []
        for turn in turns:
            blocks = [block for part in turn.parts for block in self._blocks(part)]
            if turn.role == "user":
                messages += self._user_messages(blocks)
            elif blocks:
                messages.append({"role": turn.role, "content": blocks})
        if messages[0]["role"] != "user":
            messages.insert(0, _said("user", _OPENING))
        last = messages[-1]["content"][-1]
        if messages[-1]["role"] == "assistant" and "text" in last:
            last["text"] = last["text"].rstrip()  # a prefill may not end on space
        return messages

    def _user_messages(self, blocks: list[Json]) -> list[Json]:
        results = [block for block in blocks if "toolResult" in block]
        rest = [block for block in blocks if "toolResult" not in block]
        if any("document" in block for block in rest) and not any("text" in block for block in rest):
            rest.append({"text": _ATTACHED})  # a document may not stand alone
        if results and rest and self._family.results_alone:
            return [{"role": "user", "content": results}, _said("assistant", _GO_ON), {"role": "user", "content": rest}]
        return [{"role": "user", "content": results + rest}] if blocks else []

    def _blocks(self, part: Part) -> list[Json]:
        if isinstance(part, Result):
            return self._result(part)
        if isinstance(part, Call) and self._has_tools:
            return [{"toolUse": {"toolUseId": part.id, "name": part.name, "input": arguments_of(part)}}]
        if isinstance(part, Call):
            return [{"text": f"[Called {part.name} with {part.text or '{}'}]"}]
        if isinstance(part, Thinking) and part.redacted:
            return [{"reasoningContent": {"redactedContent": part.signature}}]
        if isinstance(part, Thinking):
            return [{"reasoningContent": {"reasoningText": {"text": part.text, "signature": part.signature}}}]
        return [self._media(part) if isinstance(part, Media) else {"text": part.text}]

    def _result(self, result: Result) -> list[Json]:
        if self._has_tools and self._family.rich_results:
            content = [block for part in result.parts for block in self._blocks(part)] or [{"text": _NO_OUTPUT}]
            status = "error" if result.is_error else None
            return [{"toolResult": present(toolUseId=result.id, content=content, status=status)}]
        media = [self._media(part) for part in result.parts if isinstance(part, Media)]
        text = result.flagged(text_of(result.parts) or (_ATTACHED if media else _NO_OUTPUT))
        if self._has_tools:
            return [{"toolResult": {"toolUseId": result.id, "content": [{"text": text}]}}, *media]
        return [{"text": f"Result of {result.name}: {text}"}, *media]

    def _media(self, media: Media) -> Json:
        if media.url and not media.url.startswith("s3://"):
            raise untranslatable(media.field, "a web address; Bedrock takes only the bytes")
        if not (format := _FORMATS.get(media.mime.lower())):
            raise untranslatable(media.field, media.mime)
        source = {"s3Location": {"uri": media.url}} if media.url else {"bytes": media.data}
        kind = media.mime.lower().partition("/")[0]
        if kind != "application":
            return {kind: {"format": format, "source": source}}
        name = f"Document {next(self._documents)}"  # names must differ, and few characters are allowed in them
        return {"document": {"format": format, "name": name, "source": source}}


def _said(role: str, text: str) -> Json:
    return {"role": role, "content": [{"text": text}]}
