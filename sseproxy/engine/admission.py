"""The steps that decide whether a call is served: its head, its body, and its owner's models, limits and budgets."""

from msgspec.structs import replace

from sseproxy.accounting.limits import has_budget
from sseproxy.accounting.prices import Prices
from sseproxy.accounting.recorder import Recorder
from sseproxy.core.errors import CallerError
from sseproxy.core.record import Attempt
from sseproxy.engine.call import Call
from sseproxy.engine.engine import Next
from sseproxy.engine.reply import Reply
from sseproxy.routing.router import Router, allowed_by

_MODEL_LISTS = ("models", "fallbacks")  # with these, OpenRouter and others choose a model themselves
_NO_BUDGETS = {"tokens_per_day": None, "usd_per_day": None, "usd_per_month": None}


def check_head(call: Call, next: Next) -> Reply:
    if call.refusal:
        raise call.refusal
    return next(call)


def check_limits(recorder: Recorder, call: Call, next: Next) -> Reply:
    """Comes before the body, so that an owner who is past a limit holds nothing."""
    if (owner := call.owner).name:
        limits = owner.settings if call.operation.needs_budget else replace(owner.settings, **_NO_BUDGETS)
        recorder.admit(owner.name, limits)
    return next(call)


def receive_body(call: Call, next: Next) -> Reply:
    return next(call.receive(call) if call.receive else call)


def check_model(router: Router, call: Call, next: Next) -> Reply:
    asked, patterns = call.asked, call.owner.settings.models
    if not (call.owner.name and call.operation.names_model):
        return next(call)
    if not allowed_by(patterns)(router.without_selector(asked.model)):
        raise CallerError(403, f"This key may not use the model `{asked.model[:500]}`.", param="model")
    # Servers written in Go read `Model` as `model`, which would also dodge the price.
    other_names = ("model",) if patterns is None else ("model", *_MODEL_LISTS)
    for name in (*asked.fields, *(asked.envelope or ())):
        if name != "model" and name.casefold().removesuffix("[]") in other_names:
            raise CallerError(403, f"This key may name its model only in `model`, not in `{name}`.", param=name)
    return next(call)


def reserve_budget(recorder: Recorder, prices: Prices, call: Call, next: Next) -> Reply:
    """Sets aside what the call may cost at its first target. Its record gives that back."""
    owner = call.owner
    if owner.name and has_budget(owner.settings):
        assert call.route
        target = call.route.targets[0]
        tokens, units = call.operation.reservation(call.asked, call.client)
        most = Attempt(provider=target.name, model=target.model, estimate=tokens, units=units)
        recorder.reserve(call.id, owner.name, owner.settings, most, prices)
    return next(call)
