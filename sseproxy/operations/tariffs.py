"""What each kind of operation reserves of a budget, and what it is charged where its provider reports too little."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import ceil
from typing import NamedTuple

from msgspec.structs import replace

from sseproxy.core.record import Billing, Tokens
from sseproxy.formats.interfaces import ClientRequest, Wire, plain
from sseproxy.translate.estimate import BYTES_PER_TOKEN, PER_ATTACHMENT

DEFAULT_OUTPUT_TOKENS = 4096  # for a request that sets no limit
EVENT_FRAMING = 200  # bytes of a streamed event that are not its text

IMAGE_TOKENS = {"low": 408, "medium": 1584}  # of OpenAI's largest picture of each quality
BEST_IMAGE_TOKENS = 6240

CHARACTERS_PER_SECOND = 15  # of speech
SPOKEN_TOKENS_PER_SECOND = 21
HEARD_TOKENS_PER_SECOND = 17
COMPRESSED_BYTES_PER_SECOND = 8000  # 64 kbit/s
MAX_WAV_BYTES_PER_SECOND = 192_000  # a header can claim any rate
TRANSCRIPT_BYTES_PER_SECOND = {"text": 15, "json": 15, "srt": 35, "vtt": 35}

MAX_UNITS = 10**6  # pictures or seconds; clients and providers can name any number
_DEFERRING_FIELDS = ("background", "deferred")  # with these, a provider works on after its reply


class Estimate(NamedTuple):
    tokens: Tokens | None = None
    # For prices that are not by the token. "calls" is how often `per_request` applies; genai-prices names the others.
    units: dict[str, float] = {}


class Progress(NamedTuple):
    """How far an attempt got."""

    reported: Tokens | None
    billing: Billing | None
    is_finished: bool  # the provider came to its end, so what it reported is final
    may_be_billed: bool  # the provider did not refuse the call
    events: int  # those that held output
    size: int  # their bytes, or those of a whole body

    @property
    def is_reported(self) -> bool:
        """Some servers send zeros in place of a count."""
        return self.is_finished and bool(self.reported and (self.reported.input or self.reported.output))


Estimator = Callable[[Progress], Estimate]


class Tariff(ABC):
    """One attempt's use. It keeps only numbers, since the request's body is dropped while the answer runs."""

    def __init__(self, asked: ClientRequest, wire: Wire, prompt: int) -> None:
        self.prompt = prompt

    @abstractmethod
    def reserved(self) -> Estimate:
        """What the call may use."""

    @abstractmethod
    def estimated(self, progress: Progress) -> Estimate:
        """What a call used that may be billed, and that was not fully reported."""

    def charged(self, progress: Progress) -> Estimate:
        """Empty if the provider's report is all that there is to pay for."""
        return self.estimated(progress) if progress.may_be_billed and not progress.is_reported else Estimate()


class Free(Tariff):
    def reserved(self) -> Estimate:
        return Estimate()

    def estimated(self, progress: Progress) -> Estimate:
        return Estimate()


class PromptOnly(Tariff):
    def reserved(self) -> Estimate:
        return Estimate(Tokens(input=self.prompt))

    def estimated(self, progress: Progress) -> Estimate:
        return self.reserved()


class Query(PromptOnly):
    """Many providers bill it by the call, and count no tokens."""

    def reserved(self) -> Estimate:
        return Estimate(Tokens(input=self.prompt), {"calls": 1})


class Text(Tariff):
    def __init__(self, asked: ClientRequest, wire: Wire, prompt: int) -> None:
        super().__init__(asked, wire, prompt)
        self._limit = (wire.output_limit(asked.fields) or DEFAULT_OUTPUT_TOKENS) * max(asked.choices, 1)
        self._is_deferred = any(plain(asked.fields.get(name)) for name in _DEFERRING_FIELDS)

    def reserved(self) -> Estimate:
        return Estimate(Tokens(input=self.prompt, output=self._limit))

    def estimated(self, progress: Progress) -> Estimate:
        """Each event holds at least one token. Work that goes on unseen may use its whole limit."""
        reported = progress.reported or Tokens()
        by_size = (progress.size - progress.events * EVENT_FRAMING) // BYTES_PER_TOKEN
        written = self._limit if self._is_deferred else max(progress.events, by_size)
        return Estimate(replace(reported, input=reported.input or self.prompt, output=max(reported.output, written)))


class Images(Tariff):
    """A picture is billed in full once it is begun. Each one counts as a call."""

    def __init__(self, asked: ClientRequest, wire: Wire, prompt: int) -> None:
        super().__init__(asked, wire, prompt + (PER_ATTACHMENT if asked.upload else 0))
        self._count = min(max(asked.choices, 1), MAX_UNITS)
        self._output = self._count * IMAGE_TOKENS.get(_text(asked, "quality"), BEST_IMAGE_TOKENS)

    def reserved(self) -> Estimate:
        units: dict[str, float] = {"calls": self._count, "output_image_tokens": self._output}
        return Estimate(Tokens(input=self.prompt, output=self._output), units)

    def estimated(self, progress: Progress) -> Estimate:
        return self.reserved()

    def charged(self, progress: Progress) -> Estimate:
        return Estimate(units={"calls": self._count}) if progress.is_reported else super().charged(progress)


class Speech(Tariff):
    """The whole text is billed, however little of it the client listens to."""

    def __init__(self, asked: ClientRequest, wire: Wire, prompt: int) -> None:
        super().__init__(asked, wire, prompt)
        self._characters = len(_text(asked, "input"))

    def reserved(self) -> Estimate:
        spoken = ceil(self._characters / CHARACTERS_PER_SECOND * SPOKEN_TOKENS_PER_SECOND)
        units: dict[str, float] = {"calls": 1, "input_characters": self._characters, "output_audio_tokens": spoken}
        return Estimate(Tokens(input=self.prompt, output=spoken), units)

    def estimated(self, progress: Progress) -> Estimate:
        return self.reserved()


class Transcript(Tariff):
    """The recording's length is judged by its size, and by the size of the transcript."""

    def __init__(self, asked: ClientRequest, wire: Wire, prompt: int) -> None:
        super().__init__(asked, wire, prompt)
        upload = asked.upload
        self._seconds = upload.size / _bytes_per_second(upload.read(0, 32)) if upload else 0
        spelling = _text(asked, "response_format") or "json"
        self._transcript_rate = None if asked.stream else TRANSCRIPT_BYTES_PER_SECOND.get(spelling)

    def reserved(self) -> Estimate:
        return self._of(self._seconds)

    def estimated(self, progress: Progress) -> Estimate:
        if progress.billing and (reported := progress.billing.units.get("audio_seconds")):
            return self._of(reported)
        by_transcript = progress.size / self._transcript_rate if self._transcript_rate else 0
        return self._of(max(self._seconds, by_transcript))

    def _of(self, seconds: float) -> Estimate:
        seconds = max(ceil(min(seconds, MAX_UNITS)), 1)
        heard, written = seconds * HEARD_TOKENS_PER_SECOND, seconds * CHARACTERS_PER_SECOND // BYTES_PER_TOKEN
        units = {"calls": 1.0, "audio_seconds": seconds, "input_audio_seconds": seconds, "input_audio_tokens": heard}
        return Estimate(Tokens(input=self.prompt + heard, output=written), units)


def charged_for_batches(used: Sequence[int], progress: Progress) -> Estimate:
    """`used` has the tokens of each batch that may be billed, whatever became of the later ones."""
    return Estimate(Tokens(input=sum(used))) if used and not progress.is_reported else Estimate()


def _text(asked: ClientRequest, field: str) -> str:
    value = plain(asked.fields.get(field))
    return value if isinstance(value, str) else ""


def _bytes_per_second(head: bytes) -> int:
    if len(head) == 32 and head[8:16] == b"WAVEfmt ":
        rate: int = struct.unpack_from("<I", head, 28)[0]
        return min(rate, MAX_WAV_BYTES_PER_SECOND) or COMPRESSED_BYTES_PER_SECOND
    return COMPRESSED_BYTES_PER_SECOND
