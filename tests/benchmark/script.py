"""What the provider is to do. It travels in the prompt, which every gateway and translation keeps."""

import json
import re
import time
from dataclasses import astuple, dataclass

from tests.support.answers import Answer

MARK = "a-marked-part"  # in each turn and tool, so that the provider can tell that none was dropped
BLANK = "@000000000000000@"  # the provider writes the time of sending here
STAMP = re.compile(r"@(\d{15})@")


@dataclass(frozen=True)
class Script:
    events: int = 20
    width: int = 5  # characters of text in each event
    gap: float = 0  # seconds between events; with none, they go out as fast as they are taken
    stamped: bool = False  # for an `openai` provider only
    must_stream: bool = False  # even when asked for JSON
    marks: int = 0

    @property
    def prompt(self):
        return f"Follow this script: {json.dumps(astuple(self))}"

    @classmethod
    def found_in(cls, body):
        found = re.search(rb"Follow this script: (\[.*?\])", body)
        return found and cls(*json.loads(found[1]))

    @property
    def answer(self):
        stamp = BLANK if self.stamped else ""
        return Answer(tuple(stamp + str(n).zfill(self.width)[-self.width :] for n in range(self.events)))


def stamp():
    """The monotonic clock is the same in every process."""
    return b"@%015d@" % (time.monotonic_ns() // 1000)
