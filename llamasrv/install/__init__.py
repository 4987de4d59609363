"""Installs the pinned llama.cpp for this machine's hardware: a prebuilt wheel, or else one compiled here."""
