"""The status pages as text, from a `Recorder` alone."""

import html
import re

from sseproxy.config.keys import Key
from sseproxy.web.queries import catch_up
from sseproxy.web.status_pages.overview import overview
from sseproxy.web.status_pages.rendering import Site


def site_of(ops, origin="http://127.0.0.1", **more):
    config, recorder = ops._config, ops
    keys = [Key(name, settings) for name, settings in config.keys.items()]
    site = Site(config=config, recorder=recorder, origin=origin, **{"keys": keys, "keys_needed": bool(keys)} | more)
    catch_up(recorder)
    return site


def status_page(ops, **more):
    return overview(site_of(ops, **more), {})


def text_of(page, section=None):
    inside = re.search(f'<section id="{section}">(.*?)</section>' if section else "<main>(.*)</main>", page, re.DOTALL)
    without_links = re.sub(r"</?(a|b|code)\b[^>]*>", "", inside[1])
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", without_links)).split())
