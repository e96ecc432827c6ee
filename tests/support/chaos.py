"""What goes wrong in each request of the soak. Client and provider derive it from the model's name alone."""

import random
from typing import NamedTuple

from tests.support import answers
from tests.support.provider import DROP, HANG, JSON, RESET, Provider, Reply, refusal
from tests.support.questions import FORMATS

KEEPALIVE, TIMEOUT = 0.05, 0.5
WHOLE = {"none": 40, "pause": 6, "gzip": 3, "json": 3, "unterminated": 3, "doubled": 3}  # by weight
BEFORE_OUTPUT = {"refusal": 6, "no status line": 3, "no answer": 1, "empty": 3, "early error": 3, "web page": 2}
AFTER_OUTPUT = {"reset": 5, "drop": 3, "close": 3, "stall": 1, "error": 3, "garbage": 4, "broken chunks": 2}
FAULTS = WHOLE | BEFORE_OUTPUT | AFTER_OUTPUT
PLACES = ("first", "second")
ON_CUT = ("error", "hold", "continue")


class Plan(NamedTuple):
    """The model `openai.gemini.hold.7` is tried at an `openai` provider, then at a `gemini` one, under "hold"."""

    model: str
    client: str
    mode: str
    leaves_after: float | None
    faults: dict[str, str]  # by place

    @classmethod
    def numbered(cls, seed, number):
        first, second = random.Random(f"{seed}/{number}").choices(FORMATS, k=2)
        return cls.named(f"{first}.{second}.{ON_CUT[number % 3]}.{seed}-{number}")

    @classmethod
    def named(cls, model):
        dice = random.Random(model)
        client = dice.choice(FORMATS)
        mode = dice.choice(["stream", "stream", "json", "array" if client == "gemini" else "stream"])
        leaves_after = dice.uniform(0, 0.03) if dice.random() < 0.1 else None
        faults = dice.choices(list(FAULTS), list(FAULTS.values()), k=2)
        return cls(model, client, mode, leaves_after, dict(zip(PLACES, faults, strict=True)))

    def answer(self, place):
        """Every piece names its request and attempt, so that a stray byte shows."""
        if self.on_cut == "continue":  # the second writes the same answer from its start, which the gateway trims
            place = "either"
        pieces = random.Random(self.model + place).randint(2, 12)
        return answers.Answer(tuple(f"<{self.model} {place} {n} 北>." for n in range(pieces)))

    @property
    def on_cut(self):
        return self.model.split(".")[2]

    @property
    def must_succeed(self):
        first, second = self.faults.values()
        return first in WHOLE or (
            second in WHOLE and (first in BEFORE_OUTPUT or self.mode == "json" or self.on_cut != "error")
        )


class ChaosProvider(Provider):
    def tables(self):
        providers = {format: self.table(format, api_key_env="KEY") for format in FORMATS}
        models = {
            f"{a}.{b}.{on_cut}.*": {"targets": [f"{a}/first@*", f"{b}/second@*"], "on_cut": on_cut, "max_resumes": 1}
            for a in FORMATS
            for b in FORMATS
            for on_cut in ON_CUT
        }
        return {"providers": providers, "models": models}

    def reply_to(self, call):
        place, _, model = call.model.partition("@")
        if not model:
            return super().reply_to(call)
        plan = Plan.named(model)
        return _reply(call, plan.faults[place], plan.answer(place), random.Random(call.model))


def _reply(call, fault, answer, dice):
    format, stream, body = call.format, answers.stream(call.format, answer), answers.body(call.format, answer)
    if call.stream:
        whole = _in_pieces(b"".join(stream.whole), dice)
        begun = b"".join(stream.opening + stream.output[: dice.randint(1, len(answer.pieces))])
        half = stream.output[0][: dice.randrange(len(stream.output[0]) - 3)]
    else:
        whole, begun, half = _in_pieces(body, dice), body[: dice.randrange(1, len(body))], b""
    junk = dice.randbytes(40).translate(None, b"\r\n")
    paused = dice.randrange(len(whole))
    raw = {"chunked": False, "headers": {"transfer-encoding": "chunked"}}
    return {
        "none": Reply(*whole),
        "pause": Reply(*whole[:paused], 2 * KEEPALIVE, *whole[paused:], before=dice.choice([0, 2 * KEEPALIVE])),
        "gzip": Reply(*whole, gzip=True),
        "json": Reply(body, content_type=JSON, chunked=False),
        "unterminated": Reply(*stream.unterminated, DROP),
        "doubled": Reply(*stream.whole, answers.DONE, *stream.output),
        "refusal": refusal(format, dice.choice([401, 404, 429, 500, 503, 529])),
        "no status line": Reply(before=dice.choice([RESET, DROP])),
        "no answer": Reply(before=HANG),
        "empty": Reply(*stream.opening),
        "early error": Reply(*stream.opening, answers.error_frame(format, 529)),
        "web page": Reply(b"<html>Bad gateway</html>", content_type="text/html"),
        "reset": Reply(begun, half, RESET),
        "drop": Reply(begun, half, DROP),
        "close": Reply(begun, half),
        "stall": Reply(begun, half, HANG),
        "error": Reply(begun, answers.error_frame(format), *stream.finish, *stream.terminator),
        "garbage": Reply(begun, b"data: {%b\n\n" % junk, *stream.finish, *stream.terminator),
        "broken chunks": Reply(b"%x\r\n%b\r\nz%b\r\n" % (len(begun), begun, junk), HANG, **raw),
    }[fault]


def _in_pieces(data, dice):
    cuts = sorted(dice.sample(range(1, len(data)), dice.randint(0, 5)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
