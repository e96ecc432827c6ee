"""One request's hints for one target: what is left out from the start, and what after each refusal."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from sseproxy.core.errors import ApiError
from sseproxy.core.jsontext import Json, without
from sseproxy.core.profile import Profile
from sseproxy.core.signatures import holds_envelopes
from sseproxy.engine.hints import (
    BETA,
    BUDGET,
    CACHE_MARKS,
    HINTS_BY_FIELD,
    PAST_SIGNED,
    PAST_TEXT,
    REASONING,
    SETTINGS,
    Lesson,
    Lessons,
    changes_for,
    complaints_in,
    refuses_outright,
    remove_cache_points,
    remove_from_turns,
    settings_in,
    with_setting,
)
from sseproxy.formats.sequencer import MISSHAPEN
from sseproxy.gate.converters import ReplyPlan
from sseproxy.routing.router import Target
from sseproxy.translate.bodies import neutral
from sseproxy.translate.history import PAST_PICTURES, replace_pictures, tidy

MAX_RETRIES = 4

_BETA_HEADER, _BETA_FIELD = "anthropic-beta", "anthropic_beta"  # Bedrock takes the flags in the body
_UNVERIFIED = re.compile(
    r"signature|invalid\W{0,2}_?encrypted_(content|index)|encrypted.content.{0,200}(verif|decrypt)|(verif|decrypt).{0,40}encrypted"
    r"|thinking\W{1,3}block|item.{1,12}\b(rs|ws)_"
)
_MISSING = re.compile(r"missing|passed back|required")
_CACHING = re.compile(r"cache.?(control|point)|prompt cach")
_PICTURES = re.compile(r"image|vision|multi.?modal")
_NO_SUCH_INPUT = re.compile(r"support|unknown variant|not (an? |allowed|enabled)|expected|only text|text.only")


class Hints:
    """Call `applied` before each try, `refused` after a failed one, and `succeeded` after the last."""

    def __init__(self, lessons: Lessons, target: Target) -> None:
        self._lessons, self._model = lessons, target.model
        self._target = f"{target.name}/{target.model}"
        self._changes = lessons.about(self._target)
        self._learned: list[Lesson] = []
        self._retries = 0
        self._sent: Json = {}  # the last try's settings
        self._own: Collection[str] = ()  # the fields that pass through from the client
        self._betas: list[str] = []
        self._translated = False
        self._plan: ReplyPlan | None = None
        self.dropped: list[str] = []

    def narrowed(self, profile: Profile) -> Profile:
        """The profile, less what the target has refused in this request."""
        return replace(profile, pictures=False) if Lesson(PAST_PICTURES) in self._changes else profile

    def applied(self, body: Json, headers: dict[str, str], plan: ReplyPlan, client_betas: str | None) -> Json:
        """The body to send. It takes over `body` and `headers`, and lists in `dropped` all that it changed."""
        self._plan, self._translated = plan, plan.client.wire.family != plan.upstream.wire.family
        self._own = () if self._translated else plan.asked.fields.keys()
        self.dropped = []
        for change in self._changes:
            body = self._changed(body, change, plan)
        body = self._without_betas(body, headers, client_betas or "")
        self._sent = self._settings(body)
        return body

    def refused(self, error: ApiError) -> bool:
        """Whether the error names a hint, so that another try is worth making."""
        if error.status not in (400, 422) or error.overflow or self._retries == MAX_RETRIES:
            return False
        self._retries += 1
        complaints = complaints_in(error, self._model)
        found = dict(change for complaint in complaints for change in self._changes_for(complaint))
        new = [change for change in found if change not in self._changes]
        self._changes += new
        self._learned += [change for change in new if found[change]]
        return bool(new)

    def succeeded(self) -> None:
        if self._learned:
            self._lessons.add(self._target, self._learned)

    def _settings(self, body: Json) -> Json:
        fields = dict(settings_in(body, self._own))
        found = {hint: fields[name] for name in fields for hint in HINTS_BY_FIELD.get(name, ())}
        return found | {"tools": True} if "tools" in body or "tools" in fields else found

    def _changes_for(self, complaint: str) -> Iterator[tuple[Lesson, bool]]:
        is_about_flags = "context_management" not in complaint  # and not about the field that goes with one
        if _UNVERIFIED.search(complaint) and self._has_past_reasoning():
            yield Lesson(PAST_SIGNED), False
        elif self._translated and _CACHING.search(complaint):
            yield Lesson(CACHE_MARKS), refuses_outright(complaint)
        elif self._translated and PAST_TEXT in complaint and not _MISSING.search(complaint):
            yield Lesson(PAST_TEXT), False
        elif _PICTURES.search(complaint) and _NO_SUCH_INPUT.search(complaint) and self._has_only_past_pictures():
            yield Lesson(PAST_PICTURES), False  # the fault may lie in this caller's picture
        elif named := [flag for flag in self._betas if flag.lower() in re.findall(r"[\w-]+", complaint)]:
            yield from ((Lesson(BETA, flag), is_about_flags) for flag in named)
        elif self._betas and "beta" in complaint:
            yield Lesson(BETA, beside=tuple(self._betas)), is_about_flags  # it holds only for requests with all of them
        else:
            yield from changes_for(complaint, self._sent)

    def _has_past_reasoning(self) -> bool:
        if plan := self._plan:
            with suppress(*MISSHAPEN):
                fields = plan.asked.fields
                return holds_envelopes(fields) or plan.client.wire.drop_reasoning(dict(fields), bool)
        return False

    def _has_only_past_pictures(self) -> bool:
        if not (self._plan and self._translated):
            return False
        try:
            request = neutral(self._plan.asked, self._plan.client)
            tidy(request, self._plan.issuer)
            replace_pictures(request)
        except ApiError:
            return False
        return PAST_PICTURES in request.dropped

    def _changed(self, body: Json, change: Lesson, plan: ReplyPlan) -> Json:
        if change.hint in SETTINGS:
            return self._with_setting(body, change)
        if change.hint == PAST_PICTURES:  # the translation has replaced them
            return body
        if change.hint == PAST_SIGNED:
            found = plan.upstream.wire.drop_reasoning(body.get("request", body), bool)  # Cloud Code wraps the request
        else:
            found = self._translated and change.hint != BETA and remove_from_turns(body, change.hint)
            if self._translated and change.hint == CACHE_MARKS:
                found |= remove_cache_points(body)
        if found:
            self.dropped.append(change.hint)
        return body

    def _with_setting(self, body: Json, change: Lesson) -> Json:
        sent = self._settings(body)
        if not sent.keys() >= {change.hint, *change.beside}:
            return body
        old = sent[change.hint]
        if change.refused is not None and change.refused != (old.lower() if isinstance(old, str) else old):
            return body
        fields, value = SETTINGS[change.hint].fields, change.instead
        self.dropped.append(change.hint if value is None else f"{change.hint}, sent as {value}")
        new: Any = value.upper() if isinstance(value, str) and str(old).isupper() else value  # as Gemini writes it
        if value == "adaptive":
            fields, new = ("thinking",), {"type": value}
        elif change.hint == BUDGET and value is None:
            fields = SETTINGS[REASONING].fields  # thinking cannot be on without its budget
        return with_setting(body, fields, new, self._own)

    def _without_betas(self, body: Json, headers: dict[str, str], client_betas: str) -> Json:
        if _BETA_HEADER not in headers and _BETA_FIELD not in body:
            self._betas = []
            return body
        in_body = body.get(_BETA_FIELD) if isinstance(body.get(_BETA_FIELD), list) else None
        flags = in_body or re.findall(r"[^\s,]+", headers.get(_BETA_HEADER, ""))
        passed_through = [] if in_body or self._translated else re.findall(r"[^\s,]+", client_betas)
        refused = {
            change.refused for change in self._changes if change.hint == BETA and set(change.beside) <= set(flags)
        }
        gone = [flag for flag in flags if flag not in passed_through and refused & {flag, None}]
        kept = [flag for flag in flags if flag not in gone]
        self._betas = [flag for flag in kept if flag not in passed_through]
        self.dropped += [f"{BETA} {flag}" for flag in gone]
        if any(flag.startswith("context-management") for flag in gone):
            body = without(body, "context_management")  # it is refused without its flag
        if gone and in_body:
            return body | {_BETA_FIELD: kept} if kept else without(body, _BETA_FIELD)
        if gone and kept:
            headers[_BETA_HEADER] = ",".join(kept)
        elif gone:
            del headers[_BETA_HEADER]
        return body
