"""Input processing: validates, renders and tokenizes a call's arguments into the engine's requests."""
