"""Whether the answers are right: scored tasks against a reference server, and the divergence of logits."""
