"""A scripted model that follows a trail of files. It knows only what the tool results in each request tell it."""

import base64
import json
import re

from tests.support import answers
from tests.support.answers import Answer, Call
from tests.support.provider import RESET, Reply, answering

FIRST_FILE = "start.txt"
LAST_TURN = 2  # turns 0 and 1 each read a file
READERS = {  # each agent's tool for reading a file, by the name that a provider sees
    "Read": lambda path: {"file_path": path},
    "read": lambda path: {"filePath": path},
    "read_file": lambda path: {"file_path": path},
    "exec_command": lambda path: {"cmd": f"cat {path}"},
    "functions__exec": lambda path: {"input": f"text(await tools.exec_command({{cmd: 'cat {path}'}}))"},
}


class Model:
    """`cuts` is how many streams break off before they say why they stopped, starting with turn `cut_turn`."""

    def __init__(self, folder, cut_turn=0, cuts=0):
        self.folder, self.cut_turn, self.cuts = folder, cut_turn, cuts
        self.calls = []  # those that belong to the task

    def __call__(self, call):
        if not (reader := next((tool["name"] for tool in objects(call.json) if is_reader(tool)), None)):
            return answering(answers.TEXT)(call)  # a title
        self.calls.append(call)
        results = tool_results(call)
        turn = len(results)
        answer = self._answer(turn, reader, results[-1] if results else f"next={FIRST_FILE}")
        if not call.stream:
            return Reply(_own(answers.body(call.format, answer), turn), content_type="application/json")
        stream = answers.stream(call.format, answer)
        if frames := self._cut(turn, answer, stream):
            return Reply(*(_own(frame, turn) for frame in frames), 0.1, RESET)
        return Reply(*(_own(frame, turn) for frame in stream.whole))

    def _cut(self, turn, answer, stream):
        """The frames before the break, if this stream is to break off."""
        if turn != self.cut_turn or not self.cuts:
            return None
        self.cuts -= 1
        return stream.cut

    def _answer(self, turn, reader, result):
        if file := re.search(r"next=([\w.]+)", result):
            call = Call(f"call_turn{turn}", reader, READERS[reader](str(self.folder / file[1])))
            return Answer(("Let me", " look."), reasoning=thought(turn), calls=(call,), stop="calls")
        word = re.search(r"word=(\w+)", result)
        return Answer(("The word", " is ", f"{word[1]}.") if word else ("I got: ", result), reasoning=thought(turn))


class Stumbling(Model):
    """Each answer breaks off once: after its first words, or after all its output. Asked again, it starts over."""

    def __init__(self, folder, early):
        super().__init__(folder)
        self.early, self.cut_turns = early, set()

    def _cut(self, turn, answer, stream):
        if turn in self.cut_turns:
            return None
        self.cut_turns.add(turn)
        first = next(place for place, frame in enumerate(stream.cut) if answer.pieces[0].encode() in frame)
        return stream.cut[: first + 1] if self.early else stream.cut


def flawed(flaw, call):
    """A reply that its provider calls complete, and that is of no use."""
    if not (reader := next((tool["name"] for tool in objects(call.json) if is_reader(tool)), None)):
        return answering(answers.TEXT)(call)
    written = json.dumps({"name": reader, "arguments": READERS[reader](FIRST_FILE)})
    answer = {
        "empty": Answer(usage=answers.Usage(11, 0)),
        "no_call": Answer(stop="calls"),
        "call_as_text": Answer(("Let me look.\n<tool_", f"call>{written}</tool_call>")),
    }[flaw]
    return answering(answer)(call)


def thought(turn):
    return f"Thought {turn}: wörld 北."


def signature(turn):
    return base64.b64encode(b"\xfb\xff signed in turn %d" % turn).decode()


def _own(frame, turn):
    """Gives a sample frame this turn's ids and signature. Gemini signs its call, or else its last, empty part."""
    signed = b'"thoughtSignature": "%b", ' % answers.SIGNATURE.encode()
    frame = frame.replace(b'"functionCall"', signed + b'"functionCall"')
    if turn == LAST_TURN:
        frame = frame.replace(b'[{"text": ""}]', b'[{%b"text": ""}]' % signed)
    return frame.replace(answers.SIGNATURE.encode(), signature(turn).encode()).replace(b'sample"', b'turn%d"' % turn)


def objects(value):
    """Every JSON object in `value`, in order."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from objects(each)


def is_reader(tool):
    return "description" in tool and isinstance(tool.get("name"), str) and tool["name"] in READERS


def tool_results(call):
    kinds = ("tool", "tool_result", "function_call_output")
    return [
        json.dumps(each)
        for each in objects(call.json)
        if each.get("role", each.get("type")) in kinds or "functionResponse" in each
    ]


def returned_reasoning(call):
    """What the request holds of earlier turns' reasoning, as each format's provider would verify it."""
    found = list(objects(call.json))
    if call.format == "anthropic":
        return [(each["thinking"], each["signature"]) for each in found if each.get("type") == "thinking"]
    if call.format == "responses":
        items = [each for each in found if each.get("type") == "reasoning"]
        return [(each["summary"][0]["text"], each["encrypted_content"]) for each in items]
    if call.format == "gemini":
        return [each.get("thoughtSignature") for each in found if "functionCall" in each]
    return [each["reasoning_content"] for each in found if "reasoning_content" in each]


def sent_reasoning(format, turn):
    return {"gemini": signature(turn), "openai": thought(turn)}.get(format, (thought(turn), signature(turn)))
