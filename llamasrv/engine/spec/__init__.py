"""Speculative decoding: propose draft tokens, and verify them in the forward pass that was going to run anyway."""
