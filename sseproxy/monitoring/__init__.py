"""What operators see of requests: the log, metrics, traces, provider health and captures."""
