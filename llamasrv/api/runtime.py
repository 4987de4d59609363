"""The private core of an `LLM`, which the server and the profiler use too: its model, engine and chat format."""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import Any

from llamasrv.api.input.adapters import Adapters
from llamasrv.api.input.defaults import usable_defaults
from llamasrv.api.input.processor import InputProcessor
from llamasrv.api.input.templates import chat_format_for
from llamasrv.api.input.vision import Vision
from llamasrv.api.options import LLMOptions
from llamasrv.chat import ChatFormat
from llamasrv.engine.core import Engine
from llamasrv.engine.spec.proposers.prediction import PredictionProposer
from llamasrv.errors import LlamasrvError, RequestError
from llamasrv.loading import build, diffusion
from llamasrv.loading.plan import LoadPlan

# The engine times its first forward passes, so it waits up to this long for the chat template's warm-up to finish.
MAX_WARM_UP_SECONDS = 0.3


class Runtime:
    """A loaded model. It has no reference to its `LLM`, so holding it does not keep that from being collected."""

    def __init__(self, name: str, given: LLMOptions, template: str | None, plan: LoadPlan) -> None:
        self.plan = plan
        self.model = model = build.load_model(plan)
        self.chat_format = chat_format_for(model, template, given["tool_format"])
        self._warm_up = threading.Thread(target=_warm_up, args=[self.chat_format], name="llamasrv-warm-up", daemon=True)
        try:
            defaults = usable_defaults(given["defaults"], self.chat_format, name)
            if model.is_diffusion:
                diffusion.check_call(defaults)
            adapters, projector = Adapters(model, given["lora"]), build.load_projector(plan, model)
            if given["image_hosts"] and not plan.files.projector:
                raise RequestError(f"image_hosts is given, but {name} has no projector for images.", "image_hosts")
            # The warm-up overlaps the KV cache's allocation. During the load, it would hold up llama.cpp's log.
            self._warm_up.start()
            stepper = build.create_stepper(plan, model, given["stream_interval"] / 1000)
            self._warm_up.join(MAX_WARM_UP_SECONDS)
            self.engine = engine = Engine(stepper, plan.max_model_len)
        except BaseException:
            # The warm-up thread holds the weights, whose memory the next attempt needs.
            if self._warm_up.is_alive():
                self._warm_up.join()
            model.close()
            raise
        model.on_worker_loss = engine.abandon
        sizes = {"n_ctx": engine.limits.max_model_len, "n_batch": engine.limits.n_batch}
        vision = Vision(projector, given["image_hosts"], **sizes) if projector else None
        self.input_processor = InputProcessor(model, self.chat_format, engine, adapters, vision, defaults)
        # A drafter that `auto` chose may have failed to load.
        proposers = stepper.speculation.proposers if stepper.speculation else []
        drafters = [proposer.name for proposer in proposers if not isinstance(proposer, PredictionProposer)]
        in_force: Any = {**given, **plan.options, "defaults": defaults, "draft": ",".join(drafters) or "none"}
        self.options: LLMOptions = in_force

    def stop(self) -> None:
        """End running calls, and stop the threads. The model can then be closed."""
        if self._warm_up is not threading.current_thread():
            self._warm_up.join()
        self.engine.close()


def _warm_up(chat_format: ChatFormat) -> None:
    # An error is ignored here, as the first request that meets it raises it again.
    with suppress(LlamasrvError):
        chat_format.warm()
