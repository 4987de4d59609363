"""Speculation: guess the next tokens, and check the guesses in the pass that was going to run anyway."""

from llamasrv.engine.drafts.controller import Speculation
from llamasrv.engine.drafts.drafter import Drafter
from llamasrv.engine.drafts.lookup import LookupDrafter, PredictionDrafter
from llamasrv.engine.drafts.small_model import ModelDrafter

__all__ = ["Drafter", "LookupDrafter", "ModelDrafter", "PredictionDrafter", "Speculation"]
