"""What a provider's error means, where its status misleads or is missing.

Every server has its own sentences, so these tests look for the parts of a meaning, in any order.
"""

import re

MAX_READ = 1000  # characters

_QUOTED = re.compile(r"(?<!\w)(['\"`]).*?\1(?!\w)")
_QUOTED_NAME = re.compile(r"(['\"`])[\w.\[\]]+\1")

_EXCESS = re.compile(
    r"exceed|too (long|large|big|many)|(long|larg|great|bigg)er than|more than|overflow|over the|beyond|reduce|shorten"
    r"|must (be|have) (<|less|at most)|should be \[|>|(not|n't) fit|\bfull\b|\breached|maximum \w+ length|only support"
)
_WINDOW = re.compile(r"context (length|window|size|limit|overflow)|(max\w*|available|model'?s?) context|\bn ctx")
_PROMPT = r"\b(prompt|input|messages?|conversation|history|context)"
_LONG_PROMPT = re.compile(
    rf"{_PROMPT}s? ((is|was|are) )?too (long|large|big)|\b(prompt|input|sequence|model|seq) len"
    rf"|\bprompt (size|exceeds)|length of (the |your )?{_PROMPT}|too many tokens|token limit"
)
_ABOUT_THE_PROMPT = re.compile(_PROMPT)
_ABOUT_THE_REQUEST = re.compile(rf"{_PROMPT}|request|total|model")
_OUTPUT_LIMIT = re.compile(r"(max( new| output| completion)?|budget|output|completion) ?tokens?|thinking ?budget")
_NO_OVERFLOW = re.compile(
    r"\bper (min|sec|hour|day|month)|\b[tr]p[mdh]\b|rate ?limit|quota|throttl|please wait|try again (in|later)"
    r"|\b(daily|monthly|weekly)\b|credit|balance|string too long|array too long|cache control"
)

_TROUBLE = r"invalid|incorrect|not valid|wrong|expired|revoked|disabled|deactivated|suspended|blocked|leaked|not found"
_KEY = r"(api ?key|access (key|token)|(security|bearer|auth\w*) token|credentials?)"
_DEAD_KEY = re.compile(
    rf"{_KEY}\b[^.]{{0,40}}\b({_TROUBLE}|missing)|({_TROUBLE}|missing|no)( \w+){{0,2}} {_KEY}"
    r"|(account|organi[sz]ation|workspace) (\w+ ){0,3}(disabled|deactivated|suspended|terminated)"
    r"|authentication (failed|fails)|user location is not supported"
)
_NO_MONEY = re.compile(
    r"(balance|credits?|funds)\b[^.]{0,30}\b(too low|insufficient|exhausted|depleted|not enough|used up)"
    r"|(insufficient|not enough|out of|no|depleted|exhausted|used all|purchase|add)( \w+){0,3} (balance|credits?|funds)"
    r"|(insufficient|exceeded your( current)?) quota|(spend(ing)?|billing( hard)?|usage) (limit|cap)"
    r"|budget (has been |is )?exceeded|arrearage|overdue|payment required|(enable|activate) billing"
    r"|billing (\w+ ){0,2}(not active|not enabled|disabled)|余额不足"
)
_NO_MODEL = re.compile(
    r"model (identifier is invalid|not found|decommissioned)|on demand throughput isn.t supported|not a valid model id"
)
# These errors repeat the caller's own words, or speak of a server that the caller named.
_ABOUT_THE_CALLERS_INPUT = re.compile(
    r"extra inputs|(unknown|unrecogni[sz]ed|unexpected|unsupported) (\w+ )?(field|param|arg|name|key|prop|value)"
    r"|invalid (value|type)|supported values|expected|header"
    r"|\bmcp\b|\burl\b|download|fetch|schema|\b(tools?|messages|contents)\b"
)

_POLICY = re.compile(
    r"(content|usage|safety|bio|cyber|misalignment)( \w+)? (polic|guideline)|content filter|policy violation"
    r"|\bflagged|moderation blocked|data inspection failed|inappropriate content"
)
_ABOUT_ACCESS = re.compile(r"account|\baccess\b|api key|unavailable|timed? ?out")


def is_overflow(code: str, message: str) -> bool:
    """The prompt does not fit the context. A rate in tokens, a cap on output and one long field are something else."""
    if "context length exceeded" in _plain(f"{code} {message}"):
        return True
    text = _plain(f"{code} {_QUOTED_NAME.sub('', message[:MAX_READ])}")
    if not _EXCESS.search(text) or _NO_OVERFLOW.search(_plain(f"{code} {message}")):
        return False
    text = _OUTPUT_LIMIT.sub("", text.replace("invalid request error", ""))
    if _WINDOW.search(text):
        return True
    if _OUTPUT_LIMIT.search(_plain(message)) and not _ABOUT_THE_PROMPT.search(text):
        return False
    return bool(_LONG_PROMPT.search(text) or ("token" in text and _ABOUT_THE_REQUEST.search(text)))


def is_about_the_target(code: str, message: str) -> bool:
    """A dead key, an empty account or a model that this provider lacks.

    Such an error cools the target for everyone, so nothing counts that the caller could have put into the message.
    """
    if _ABOUT_THE_CALLERS_INPUT.search(_plain(message)):
        message = ""
    text = _plain(f"{code}. {_QUOTED.sub('', message[:MAX_READ])}")
    return bool(_DEAD_KEY.search(text) or _NO_MONEY.search(text) or _NO_MODEL.search(text))


def is_policy_refusal(code: str, message: str) -> bool:
    text = _plain(f"{code} {message}")
    return bool(_POLICY.search(text)) and not _ABOUT_ACCESS.search(text)


def _plain(text: str) -> str:
    return text[:MAX_READ].lower().replace("_", " ").replace("-", " ")
