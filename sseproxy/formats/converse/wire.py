"""The names and ids that Converse accepts."""

import re

from sseproxy.formats.interfaces import ProviderWire


class ConverseWire(ProviderWire):
    name = family = "converse"
    history_field = "messages"
    count_field = "inputTokens"
    call_id = re.compile(r"[\w.:-]{1,64}", re.ASCII)
    object_arguments = True
