"""For running under your own gunicorn. `sseproxy serve` needs none of this.

SSEPROXY_CONFIG=examples/sseproxy.toml gunicorn -c examples/gunicorn.conf.py
"""

import os
import re

import sseproxy

_server = sseproxy.Config.from_file(os.environ["SSEPROXY_CONFIG"]).server

wsgi_app = "sseproxy:create_app()"
bind = f"{_server.host}:{_server.port}"
workers = _server.workers
worker_class = "gthread"

# A stream holds a thread. With none to spare, gunicorn would queue /healthz and the 503s in silence.
threads = _server.max_streams + 32
worker_connections = 2 * threads

# Longer than the drain, so that open streams get their error ending before the worker is killed.
graceful_timeout = int(_server.drain_timeout) + 5

max_requests = 0  # recycling a worker would cut its streams
control_socket_disable = True


def post_fork(_master, worker):
    worker.log.error_log.addFilter(_without_the_request)


def _without_the_request(entry):
    """Gunicorn's warning about a malformed request quotes it, and it may hold a key."""
    if harmless := re.match("Invalid request|Error handling request", str(entry.msg)):
        entry.msg, entry.args = harmless[0], ()
    return True
