"""A conversation in no format: `spell` writes it as a client would, and `heard` reads it from a provider's request.

`heard` fails on a history whose shape the vendor refuses. It leaves out reasoning.
"""

import json
import re
from dataclasses import dataclass
from itertools import groupby

from tests.support.questions import family


@dataclass
class System:
    text: str


@dataclass
class User:
    text: str


@dataclass
class Said:
    text: str


@dataclass
class File:
    mime: str
    data: str

    @property
    def url(self):
        return f"data:{self.mime};base64,{self.data}"


@dataclass
class Called:
    id: str
    name: str
    arguments: dict


@dataclass
class Returned:
    id: str
    text: str
    files: tuple = ()


PNG = File("image/png", "iVBORw0KGgo+/+/A")
PDF = File("application/pdf", "JVBERi0xLjQK")


def spell(format, items):
    system = [item.text for item in items if isinstance(item, System)]
    items = [item for item in items if not isinstance(item, System)]
    turns = [(by_model, list(each)) for by_model, each in groupby(items, lambda item: isinstance(item, Said | Called))]
    if format == "openai":
        messages = [message for by_model, turn in turns for message in _chat_turn(by_model, turn)]
        return {"messages": [{"role": "system", "content": text} for text in system] + messages}
    if format == "responses":
        return {"input": [{"role": "developer", "content": text} for text in system] + list(map(_item, items))}
    if format == "anthropic":
        messages = [{"role": "assistant" if by else "user", "content": list(map(_block, turn))} for by, turn in turns]
        return {"system": [_block(User(text)) for text in system], "messages": messages}
    names = {item.id: item.name for item in items if isinstance(item, Called)}
    contents = [{"role": "model" if by else "user", "parts": [_part(i, names) for i in turn]} for by, turn in turns]
    return {"systemInstruction": {"parts": [{"text": text} for text in system]}, "contents": contents}


def declare(format, schemas):
    """The `tools` field for a mapping from name to schema."""
    if format == "anthropic":
        return {"tools": [{"name": name, "input_schema": schema} for name, schema in schemas.items()]}
    field = "parametersJsonSchema" if family(format) == "gemini" else "parameters"
    functions = [{"name": name, field: schema} for name, schema in schemas.items()]
    if family(format) == "gemini":
        return {"tools": [{"functionDeclarations": functions}]}
    return {"tools": [{"type": "function", **({"function": f} if format == "openai" else f)} for f in functions]}


def declared(format, body):
    if family(format) == "gemini":
        return {each["name"]: each.get("parametersJsonSchema") for each in body["tools"][0]["functionDeclarations"]}
    functions = [tool.get("function", tool) for tool in body["tools"]]
    return {each["name"]: each["input_schema" if format == "anthropic" else "parameters"] for each in functions}


def _chat_turn(by_model, turn):
    if by_model:
        calls = [
            {"id": i.id, "type": "function", "function": {"name": i.name, "arguments": json.dumps(i.arguments)}}
            for i in turn
            if isinstance(i, Called)
        ]
        text = "".join(item.text for item in turn if isinstance(item, Said))
        return [{"role": "assistant", "content": text, **({"tool_calls": calls} if calls else {})}]
    return [
        {"role": "tool", "tool_call_id": i.id, "content": list(map(_chat_part, [User(i.text), *i.files]))}
        if isinstance(i, Returned)
        else {"role": "user", "content": [_chat_part(i)]}
        for i in turn
    ]


def _chat_part(item):
    if isinstance(item, User):
        return {"type": "text", "text": item.text}
    if item.mime.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": item.url}}
    return {"type": "file", "file": {"file_data": item.url}}


def _item(item):
    if isinstance(item, Called):
        return {"type": "function_call", "call_id": item.id, "name": item.name, "arguments": json.dumps(item.arguments)}
    if isinstance(item, Returned):
        output = list(map(_input_part, [User(item.text), *item.files])) if item.files else item.text
        return {"type": "function_call_output", "call_id": item.id, "output": output}
    if isinstance(item, Said):
        return {"role": "assistant", "content": [{"type": "output_text", "text": item.text}]}
    return {"role": "user", "content": [_input_part(item)]}


def _input_part(item):
    if isinstance(item, User):
        return {"type": "input_text", "text": item.text}
    if item.mime.startswith("image/"):
        return {"type": "input_image", "image_url": item.url}
    return {"type": "input_file", "file_data": item.url}


def _block(item):
    if isinstance(item, Called):
        return {"type": "tool_use", "id": item.id, "name": item.name, "input": item.arguments}
    if isinstance(item, Returned):
        content = list(map(_block, [User(item.text), *item.files]))
        return {"type": "tool_result", "tool_use_id": item.id, "content": content}
    if isinstance(item, File):
        source = {"type": "base64", "media_type": item.mime, "data": item.data}
        return {"type": "image" if item.mime.startswith("image/") else "document", "source": source}
    return {"type": "text", "text": item.text}


def _part(item, names):
    if isinstance(item, Called):
        return {"functionCall": {"id": item.id, "name": item.name, "args": item.arguments}}
    if isinstance(item, Returned):
        answer = {"id": item.id, "name": names.get(item.id, "lost"), "response": {"output": item.text}}
        return {"functionResponse": answer | {"parts": [_part(file, names) for file in item.files]}}
    if isinstance(item, File):
        return {"inlineData": {"mimeType": item.mime, "data": item.data}}
    return {"text": item.text}


def heard(format, body):
    read = {"openai": _from_chat, "responses": _from_responses, "anthropic": _from_anthropic, "gemini": _from_gemini}
    items = list(read[family(format)](body["request"] if format == "cloudcode" else body))
    legal_id = {"openai": ".{1,40}", "responses": ".{1,64}", "anthropic": "[A-Za-z0-9_-]+"}.get(format, ".*")
    waiting, answering = [], False
    for item in items:
        if isinstance(item, Returned):
            assert item.id in waiting, "a result answers no call"
            waiting.remove(item.id)
        elif isinstance(item, Called):
            assert re.fullmatch(legal_id, item.id) and not (waiting and answering)
            waiting.append(item.id)
        else:
            assert not waiting or (isinstance(item, Said) and not answering), "a call is not answered right after it"
        answering = isinstance(item, Returned)
    assert not waiting
    return items


def _contents(kind, content):
    """Text and files, as any format but Gemini spells them."""
    for part in [{"text": content}] if isinstance(content, str) else content or ():
        if "text" in part:
            yield kind(part["text"])
        elif source := part.get("source"):
            assert (part["type"] == "image") == source["media_type"].startswith("image/")
            yield File(source["media_type"], source["data"])
        else:
            url = part.get("image_url") or part.get("file", part)["file_data"]
            yield File(*re.fullmatch("data:(.*);base64,(.*)", url if isinstance(url, str) else url["url"]).groups())


def _returned(id, content):
    parts = list(_contents(str, content))
    text = "".join(part for part in parts if isinstance(part, str))
    return Returned(id, text, tuple(part for part in parts if isinstance(part, File)))


_ROLES = {"system": System, "developer": System, "user": User, "assistant": Said, "model": Said}


def _from_chat(body):
    for message in body["messages"]:
        if message["role"] == "tool":
            yield _returned(message["tool_call_id"], message["content"])
        else:
            yield from _contents(_ROLES[message["role"]], message["content"] or None)
        for call in message.get("tool_calls", ()):
            yield Called(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))


def _from_responses(body):
    yield from _contents(System, body.get("instructions"))
    for item in body["input"]:
        if "role" in item:
            yield from _contents(_ROLES[item["role"]], item["content"])
        elif item["type"] == "function_call":
            yield Called(item["call_id"], item["name"], json.loads(item["arguments"]))
        elif item["type"] == "function_call_output":
            yield _returned(item["call_id"], item["output"])


def _from_anthropic(body):
    yield from _contents(System, body.get("system"))
    for message in body["messages"]:
        assert message["content"]
        for block in message["content"]:
            if block["type"] == "tool_use":
                yield Called(block["id"], block["name"], block["input"])
            elif block["type"] == "tool_result":
                yield _returned(block["tool_use_id"], block.get("content"))
            elif not block["type"].endswith("thinking"):
                assert block.get("text", "-").strip(), "an empty text block"
                yield from _contents(_ROLES[message["role"]], [block])


def _from_gemini(body):
    yield from (System(part["text"]) for part in body.get("systemInstruction", {"parts": []})["parts"])
    for content in body["contents"]:
        assert content["role"] in ("user", "model") and content["parts"]
        for part in content["parts"]:
            if call := part.get("functionCall"):
                yield Called(call.get("id", call["name"]), call["name"], call["args"])
            elif answer := part.get("functionResponse"):
                [text] = answer["response"].values()
                yield Returned(answer.get("id", answer["name"]), text, tuple(map(_blob, answer.get("parts", ()))))
            elif "inlineData" in part:
                yield _blob(part)
            elif part["text"]:
                yield _ROLES[content["role"]](part["text"])


def _blob(part):
    return File(part["inlineData"]["mimeType"], part["inlineData"]["data"])


def continued(client, reply, fields=None):
    """The next request of a client that sends a JSON reply back as it came, with a result for each call."""
    fields = fields or spell(client, [User("Go.")])
    if client == "openai":
        said = reply["choices"][0]["message"]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in said["tool_calls"]]
        return fields | {"messages": [*fields["messages"], said, *results]}
    if client == "responses":
        results = [_item(Returned(item["call_id"], "ok")) for item in reply["output"] if "call_id" in item]
        return fields | {"input": [*fields["input"], *reply["output"], *results]}
    if client == "anthropic":
        results = [_block(Returned(block["id"], "ok")) for block in reply["content"] if block["type"] == "tool_use"]
        turns = [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": results}]
        return fields | {"messages": fields["messages"] + turns}
    said = reply["candidates"][0]["content"]
    calls = [part["functionCall"] for part in said["parts"] if "functionCall" in part]
    results = [{"functionResponse": {"name": call["name"], "response": {"output": "ok"}}} for call in calls]
    return fields | {"contents": [*fields["contents"], said, {"role": "user", "parts": results}]}
