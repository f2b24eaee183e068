"""Middleware for Serve's HTTP proxy, which would otherwise read every body into memory before the ingress sees it."""

# Serve reads these from the environment of its controller, whose proxies inherit them.
ENVIRONMENT = {
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "deployments.proxy.middleware.install",
    # Serve replaces a dead proxy after three failed checks, which by default are ten seconds apart.
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "0.5",
}
