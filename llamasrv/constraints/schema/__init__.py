"""JSON Schema, translated to the subset that llguidance enforces."""
