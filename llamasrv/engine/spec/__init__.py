"""Speculative decoding: propose draft tokens, and verify them in the forward pass that was going to run anyway."""

from llamasrv.engine.spec.controller import SpeculationController
from llamasrv.engine.spec.proposers.base import Proposer
from llamasrv.engine.spec.proposers.draft_model import DraftModelProposer
from llamasrv.engine.spec.proposers.ngram import NgramProposer
from llamasrv.engine.spec.proposers.prediction import PredictionProposer

__all__ = ["DraftModelProposer", "NgramProposer", "PredictionProposer", "Proposer", "SpeculationController"]
