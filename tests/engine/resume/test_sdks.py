"""Each official SDK's accumulator builds one right message from a stream that was cut twice."""

import pytest

from tests.engine.resume.model import STORY, cut_after, rest_of, whole
from tests.support import answers
from tests.support.provider import RESET, Reply
from tests.support.questions import FORMATS
from tests.web.test_sdks import SDKS

ANSWER = answers.Answer(STORY.pieces, "", answers.CALLS.calls, "calls")


@pytest.mark.parametrize("sdk", SDKS)
@pytest.mark.parametrize("format", FORMATS)
def test_the_final_message_is_whole(provider, single, sdk, format):
    provider.script(
        "m",
        Reply(cut_after(format, ANSWER, "dawn"), 0.02, RESET),
        lambda call: Reply(cut_after(format, rest_of(ANSWER, call.json), "weather").removesuffix(b"}\n\n")),
        lambda call: Reply(whole(format, rest_of(ANSWER, call.json))),
    )
    result = SDKS[sdk](single(format, on_cut="continue").url).accumulate("m")
    assert (result.text, [call[1:] for call in result.calls]) == (ANSWER.text, [call[1:] for call in ANSWER.calls])
    assert len(provider.calls) == 3
