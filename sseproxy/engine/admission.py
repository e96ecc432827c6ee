"""The steps that decide whether a call is served: its head, its body, and its owner's models, limits and budgets."""

from msgspec.structs import replace

from sseproxy.accounting.limits import Payer, has_budget
from sseproxy.accounting.prices import Prices
from sseproxy.accounting.recorder import Recorder
from sseproxy.core.errors import CallerError
from sseproxy.engine.call import Call, Owner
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
    recorder.admit(_payers(call.owner))
    return next(call)


def check_rates(recorder: Recorder, call: Call, next: Next) -> Reply:
    """Takes the place of `check_limits` for a call that a spent budget must not refuse yet."""
    recorder.admit([each._replace(limits=replace(each.limits, **_NO_BUDGETS)) for each in _payers(call.owner)])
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
    """Sets aside what the call may cost at its dearest target. Its record gives that back."""
    payers = [each for each in _payers(call.owner) if has_budget(each.limits)]
    if payers:
        assert call.route
        targets = ((each.name, each.model) for each in (*call.route.targets, *call.route.overflow))
        recorder.reserve(call.id, payers, call.operation.reservation(call.asked, call.client), targets, prices)
    return next(call)


def _payers(owner: Owner) -> list[Payer]:
    payers = [Payer("key", owner.name, owner.settings)] if owner.name else []
    if owner.settings.team and owner.team_limits:
        payers.append(Payer("team", owner.settings.team, owner.team_limits))
    return payers
