"""Every choice of what goes into a batch. It only does accounting, so it needs no weights."""
