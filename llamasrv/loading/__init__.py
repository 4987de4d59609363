"""Decides how a model is loaded, and loads it: `files.find`, then `plan.plan`, then `build`."""
