"""The HTTP routes: one module or package for each group, each with a `router`.

To add a route:

1. Write a module here (under `openai/` or `anthropic/` if it belongs to that API):

       router = APIRouter()


       class SummaryBody(StrictDict, total=False):  # An unknown field is reported, or with --strict-fields refused.
           text: Required[str]
           model: str


       @router.post("/extras/summary", openapi_extra=documented(SummaryBody))
       async def summarize(request: Request) -> Response:
           body = await read_body(request, SummaryBody)
           name, llm, overrides = await dependencies.llm_for(request, body)
           stream = llm.aio.stream(f"Summarize this: {body['text']}", **overrides)
           result = await dependencies.wait(request, stream)
           return json_response({"model": name, "summary": result.text})

   - The body is a `StrictDict` (from `_options`). `read_body` (in `protocol.bodies`) validates it and applies the
     size and queue limits, so do not declare it as a FastAPI parameter. `documented` adds it to `/openapi.json`, as
     FastAPI does the function's docstring.
   - Get the model from `dependencies.llm_for`, `embedder` or `vocabulary`. They load it if need be, and keep it
     loaded until the response ends. Always pass `overrides` on: they select the LoRA adapter and isolate API keys.
   - Generate only through `llm.aio`, and hand the stream to `dependencies.wait` for a whole response, or to
     `dependencies.start` and then `http.responses.event_stream` for server-sent events. That applies admission
     control, counts the tokens, and cancels the generation if the client disconnects. `openai/completions.py` does
     both.
   - Declare a field that must not be ignored as `Unsupported` (in `protocol/fields.py`). Pass one that is only advice,
     and is not acted on, to `protocol.ignored.note_ignored`, and a chat's options to
     `dependencies.drop_unusable_reasoning`.
   - Raise `RequestError(message, field)` for bad input; it becomes a 400. Never block the event loop.

2. Add the module to `AUTHENTICATED_ROUTES` in `server/app.py`, which puts it behind the API key check.

3. Test it in `tests/server/`, where the `url` fixture is a running server. `test_access.py` and `test_openapi.py`
   find the route in `/openapi.json`, and check its authentication and fuzz its body.

4. Describe it in `docs/reference/server.md`. A route's path and body fields are public surface: record them with
   `python -m tests.compatibility.surface`. Once released, none can be renamed, removed or made required.
"""
