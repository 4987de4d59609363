"""What measurements write down: a trace's records, and what they were measured with."""
