"""What the protocols share: reading bodies, common fields and their spellings, and parts of replies."""
