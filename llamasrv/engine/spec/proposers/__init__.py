"""Sources of draft tokens. Each implements the protocol in `base`."""
