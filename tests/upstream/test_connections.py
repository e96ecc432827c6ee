"""Connections to the provider: reuse, TLS and proxies."""

import os
import ssl
import threading
import time
from base64 import b64encode

import pytest

import sseproxy
from sseproxy.upstream import connections
from tests.support import answers
from tests.support.client import ask
from tests.support.environment import made_up_key, wait_for
from tests.support.provider import DROP, HANG, RESET, Reply, answering
from tests.support.reader import assert_same
from tests.support.serve import run_python
from tests.support.sockets import refusing_port, silent_server
from tests.support.tunnel import Proxy

HEALTHY = answering(answers.TEXT)
LOGIN = "someone:made-up-password"


def ask_and_settle(gateway, **fields):
    """The record comes once the connection is back in the pool."""
    number = len(gateway.records) + 1
    result = ask(gateway.url, "openai", **fields).read()
    return result, gateway.record(number)


def test_a_connection_serves_again_after_a_stream(provider, single):
    gateway = single()

    def reused():  # on a busy machine, the end of the HTTP body can come too late
        return ask_and_settle(gateway, stream=True) and len({call.peer_port for call in provider.calls}) < len(
            provider.calls
        )

    wait_for(reused, "a connection to serve twice")


def test_the_pool_keeps_a_connection_for_every_stream(provider, single):
    gateway, body = single(), answers.body("openai")
    for wave in (1, 2):
        together = threading.Event()
        provider.script("m", Reply(body, before=together))
        clients = [threading.Thread(target=lambda: ask(gateway.url, "openai").body) for _ in range(16)]
        for client in clients:
            client.start()
        provider.wait_for_call(16 * wave)
        together.set()
        gateway.record(16 * wave)
    assert len({call.peer_port for call in provider.calls}) == 16


def test_a_pooled_connection_that_was_closed_meanwhile_is_not_a_failure(provider, single):
    gateway = single()
    ask_and_settle(gateway)
    provider.close_connections()
    result, record = ask_and_settle(gateway)
    assert result.stop and [each.ending for each in record.attempts] == ["clean"]


@pytest.mark.parametrize("closing", [DROP, RESET])
def test_a_pooled_connection_that_closes_on_use_is_retried_and_not_counted(provider, chain, closing):
    provider.script("first", HEALTHY, Reply(before=closing), HEALTHY)
    gateway = chain()
    ask_and_settle(gateway)
    result, record = ask_and_settle(gateway)
    assert result.stop and [(each.target, each.ending) for each in record.attempts] == [("a/first", "clean")]
    earlier, stale, retried = provider.calls
    assert earlier.peer_port == stale.peer_port != retried.peer_port and retried.body == stale.body


def test_a_pooled_connection_that_drops_after_a_while_is_a_failed_attempt(provider, chain, monkeypatch):
    monkeypatch.setattr("sseproxy.upstream.client.STALE_SECONDS", 0.05)
    provider.script("first", HEALTHY, lambda call: time.sleep(0.1) or Reply(before=DROP), HEALTHY)
    gateway = chain()
    ask_and_settle(gateway)
    result, record = ask_and_settle(gateway)
    assert result.stop and [each.ending for each in record.attempts] == ["failed", "clean"]
    assert [call.model for call in provider.calls] == ["first", "first", "second"]


def test_a_connection_that_was_idle_for_long_is_not_used_again(provider, single, monkeypatch):
    monkeypatch.setattr("sseproxy.upstream.connections.MAX_IDLE_SECONDS", 0)
    gateway = single()
    assert ask_and_settle(gateway)[0].stop and ask_and_settle(gateway)[0].stop
    assert len({call.peer_port for call in provider.calls}) == 2


def test_an_idle_connection_that_closes_while_it_is_looked_at_fails_no_other_call(provider, single, monkeypatch):
    assert ask_and_settle(single())[0].stop
    for connection in list(connections._idle.get()):
        if connection.sock:
            connection.sock.close()  # as when another thread is halfway through closing that gateway
    monkeypatch.setattr(connections, "SWEEP_SECONDS", 0)
    assert ask_and_settle(single())[0].stop


FORKING = """
import os, sys, sseproxy
from werkzeug.test import Client

config = sseproxy.Config.from_dict({"providers": {"p": {"format": "openai", "base_url": sys.argv[1]}}})
gateway = Client(sseproxy.Gateway(config))
call = lambda: gateway.post("/v1/chat/completions", json={"model": "m", "messages": []}, buffered=True).status_code
print(call(), flush=True)
for _ in range(2):
    if os.fork() == 0:
        print(call(), flush=True)
        os._exit(0)
    os.wait()
print(call())
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_have_connections_of_their_own(provider, tmp_path):
    assert run_python("-c", FORKING, provider.url, folder=tmp_path).stdout.split() == ["200"] * 4
    parent, first_child, second_child, parent_again = (call.peer_port for call in provider.calls)
    assert parent == parent_again and len({parent, first_child, second_child}) == 3


def test_that_retry_happens_once_and_never_on_a_new_connection(provider, single):
    provider.script("m", HEALTHY, Reply(before=DROP))
    gateway = single()
    ask_and_settle(gateway)
    assert ask_and_settle(gateway)[0].error and len(provider.calls) == 3
    assert ask_and_settle(gateway)[0].error and len(provider.calls) == 4


def test_a_pooled_connection_that_breaks_after_the_status_line_is_not_retried(provider, single):
    provider.script("m", HEALTHY, Reply(DROP))
    gateway = single()
    ask_and_settle(gateway)
    assert ask_and_settle(gateway)[0].error and len(provider.calls) == 2


def test_an_unknown_authority_is_refused_before_the_key_is_sent(secure, embed):
    response = ask(embed({"p": secure.table("openai", api_key_env="KEY_A")}).url, "openai")
    assert response.status == 502 and "TLS: unable to get local issuer certificate" in response.read().error
    assert not secure.calls


def test_a_certificate_for_another_host_is_refused(ca, secure, embed, ca_file):
    ca.issue_cert("elsewhere.invalid").configure_cert(secure.socket.context)
    response = ask(embed({"p": secure.table("openai")}, ca_file=ca_file).url, "openai")
    assert "mismatch" in response.read().error and not secure.calls


@pytest.mark.parametrize("setting", ["ca_file", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"])
def test_a_private_authority_is_trusted_when_named(secure, embed, ca_file, monkeypatch, setting):
    server = {"ca_file": ca_file} if setting == "ca_file" else monkeypatch.setenv(setting, ca_file) or {}
    assert_same(ask(embed({"p": secure.table("openai")}, **server).url, "openai").read(), answers.TEXT)


def test_a_ca_file_that_cannot_be_read_stops_the_start(secure, embed, tmp_path):
    with pytest.raises(sseproxy.ConfigError, match=r"server\.ca_file"):
        embed({"p": secure.table("openai")}, ca_file=str(tmp_path / "missing.pem"))


def test_the_ca_bundle_is_parsed_once_for_all_connections(secure, embed, ca_file, monkeypatch):
    loads, load = [], ssl.SSLContext.load_verify_locations
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *a, **k: loads.append(load(*a, **k)))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", ca_file)
    secure.script("m", answering(answers.TEXT, chunked=False))
    gateway = embed({"p": secure.table("openai")})
    assert all(ask(gateway.url, "openai").read().stop for _ in range(3))
    assert (len({call.peer_port for call in secure.calls}), len(loads)) == (3, 1)


@pytest.mark.parametrize("route", ["direct", "http", "https"])
def test_over_tls_large_bodies_pass_events_are_live_and_leaving_cancels(ca, secure, embed, ca_file, use_proxy, route):
    answer = answers.Answer(("x" * 300_000, "The end"))
    secure.script("m", answering(answer), Reply(b"".join(answers.stream("openai", answer).cut), HANG))
    with Proxy(secure, ca=ca if route == "https" else None) as proxy:
        if route != "direct":
            use_proxy(f"{route}://{proxy.address}")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("REQUESTS_CA_BUNDLE", ca_file)
            gateway = embed({"p": secure.table("openai")}, keepalive=1000)
        assert_same(ask_and_settle(gateway, prompt="y" * 8_000_000)[0], answer)
        response = ask(gateway.url, "openai", stream=True, prompt="y" * 8_000_000)
        response.read_until(b"The end")
        response.close()
        wait_for(lambda: secure.calls[1].hung_up_at, "the provider's connection to close")
        assert len(secure.calls) == 2 and len({call.peer_port for call in secure.calls}) == 1
        assert len(proxy.requests) == (0 if route == "direct" else 1)


def test_https_proxy_gets_its_own_login_and_the_provider_its_own_key(secure, embed, ca_file, use_proxy):
    with Proxy(secure) as proxy:
        use_proxy(f"http://{LOGIN}@{proxy.address}")
        gateway = embed({"p": secure.table("openai", api_key_env="KEY_A")}, ca_file=ca_file)
        assert ask(gateway.url, "openai", stream=True).read().stop
    [(line, headers)], [call] = proxy.requests, secure.calls
    assert line == "CONNECT " + secure.url.removeprefix("https://")
    assert headers["proxy-authorization"] == f"Basic {b64encode(LOGIN.encode()).decode()}"
    assert call.headers["authorization"] == f"Bearer {made_up_key('KEY_A')}"
    assert "authorization" not in headers and "proxy-authorization" not in call.headers


def test_a_proxy_does_not_lift_verification(secure, embed, use_proxy):
    with Proxy(secure) as proxy:
        use_proxy(proxy.address)
        assert "TLS" in ask(embed({"p": secure.table("openai")}).url, "openai").read().error
    assert proxy.requests and not secure.calls


def test_http_proxy_is_asked_for_the_whole_url(provider, single, use_proxy):
    with Proxy(provider) as proxy:
        use_proxy(f"http://{LOGIN}@{proxy.address}", "HTTP_PROXY")
        assert ask(single().url, "openai").read().stop
    [(line, headers)] = proxy.requests
    assert line == f"POST {provider.url}/v1/chat/completions" and headers["proxy-authorization"]


def test_no_proxy_is_heeded(provider, single, monkeypatch):
    with Proxy(provider) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.address)
        assert ask(single().url, "openai").read().stop and not proxy.requests


def test_proxy_variables_are_read_only_at_the_start(provider, single, use_proxy):
    gateway = single()
    with Proxy(provider) as proxy:
        use_proxy(proxy.address, "HTTP_PROXY")
        assert ask(gateway.url, "openai").read().stop and not proxy.requests


@pytest.mark.parametrize("fault", ["refused", "timed out", "407", "unknown scheme"])
def test_a_failure_through_a_proxy_names_it_but_not_its_login(secure, embed, ca_file, use_proxy, fault):
    with refusing_port() as closed, silent_server() as silent, Proxy(secure, status=407) as proxy:
        address = "{}:{}".format(*{"timed out": silent, "407": proxy.socket}.get(fault, closed).getsockname())
        use_proxy(f"{'gopher' if fault == 'unknown scheme' else 'http'}://{LOGIN}@{address}")
        timeout = 0.2 if fault == "timed out" else 100
        error = (
            ask(embed({"p": secure.table("openai")}, ca_file=ca_file, connect_timeout=timeout).url, "openai")
            .read()
            .error
        )
    assert f"proxy {address}" in error and (fault in error.replace(address, "") or fault == "unknown scheme")
    assert not any(part in error for part in LOGIN.split(":"))
