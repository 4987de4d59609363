"""What all routes share: authentication, body parsing, responses, connection limits and admission control."""
