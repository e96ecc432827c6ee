"""What to say about a setting of LiteLLM's that is not carried over."""

_CALLBACKS = "success_callback failure_callback callbacks service_callbacks alerting"
_BY_ADVICE = {
    "not carried over; see the ledger, /metrics and on_complete, and server.otlp_endpoint for traces": _CALLBACKS,
    "has no counterpart; each key and target is tried once, and one that fails cools down": (
        "num_retries max_retries retry_after retry_policy allowed_fails allowed_fails_policy cooldown_time"
    ),
    "has no counterpart; conversations are spread by `weights`": "routing_strategy routing_strategy_args",
    "not needed; a hint that a model does not take is left out, and recorded": "drop_params modify_params",
    "not needed; the address has no version": "api_version",
    "not carried over; to share usage and limits between machines, set server.ledger to a redis:// address": (
        "redis_host redis_port redis_password redis_url redis_db"
    ),
    "its virtual keys, teams and models are not read; make keys with `sseproxy keys add`": (
        "database_url store_model_in_db"
    ),
    "has no counterpart; limits belong to client keys": (
        "max_budget budget_duration max_parallel_requests global_max_parallel_requests"
    ),
    "a default has no counterpart; the provider's `extra_body` would override what clients send": (
        "temperature top_p seed stop presence_penalty frequency_penalty reasoning_effort thinking"
    ),
    "a default has no counterpart; the provider's `max_output_tokens` would be a cap": (
        "max_tokens max_completion_tokens"
    ),
    "has no counterpart; for a deployment with a name of its own, add its price under [prices]": "base_model",
    "HAS NO COUNTERPART, so requests are not checked; `on_request` can check them in Python": (
        "guardrails custom_auth enable_jwt_auth allowed_ips"
    ),
    "not copied; put them in the file that server.env_file names": "environment_variables",
    "not copied; name the file in GOOGLE_APPLICATION_CREDENTIALS": "vertex_credentials",
    "not copied; AWS's own variables and profiles give one login for all providers": (
        "aws_access_key_id aws_secret_access_key aws_session_token aws_profile_name aws_role_name aws_session_name"
    ),
    "not copied; set AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET, or use a managed identity": (
        "tenant_id client_id client_secret azure_ad_token"
    ),
}

ADVICE = {name: text for text, names in _BY_ADVICE.items() for name in names.split()}
NAMES_ONLY = {*_CALLBACKS.split(), "environment_variables"}  # what they list may be shown
