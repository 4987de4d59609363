"""Uses LangChain's and LlamaIndex's wrappers of llama-cpp-python, and prints what they answer as JSON.

Usage: program.py WHEN MODEL EMBEDDING_MODEL

WHEN is where `install` comes, "before" or "after" their import, or "never".
"""

# ruff: noqa: E402

import asyncio
import json
import pickle
import sys
import threading
from pathlib import Path
from typing import Literal

when, model, embedding_model = sys.argv[1:]
contacted = []


def refuse_the_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        contacted.append(arguments)
        raise PermissionError("The wrappers need no network.")


sys.addaudithook(refuse_the_network)

import llamasrv.compat

if when == "before":
    llamasrv.compat.install()

from langchain_community.chat_models.llamacpp import ChatLlamaCpp
from langchain_community.embeddings.llamacpp import LlamaCppEmbeddings
from langchain_community.llms.llamacpp import LlamaCpp
from langchain_core.messages import HumanMessage, ToolMessage
from llama_cpp import LlamaGrammar, LogitsProcessorList, StoppingCriteriaList
from llama_index.core.llms import ChatMessage
from llama_index.llms.llama_cpp import LlamaCPP
from pydantic import BaseModel

if when == "after":
    llamasrv.compat.install()

FRANCE = "The capital of France is"
QUESTION = "What is the capital of France?"
COMMON = {"n_threads": 1, "verbose": False}
GREEDY = {"model_path": model, "temperature": 0, "max_tokens": 12, "rope_freq_base": 0, **COMMON}


class Weather(BaseModel):
    """Get the weather in a city."""

    city: Literal["Oslo", "Paris"]


def langchain_completions():
    llm = LlamaCpp(**GREEDY)
    tokenizer, calls = llm.client.tokenizer(), []

    def only_london(input_ids, scores):
        calls.append((threading.current_thread().name, input_ids.tolist()))
        scores[tokenizer.encode(" London")] += 100
        return scores

    at_seven = StoppingCriteriaList([lambda input_ids, _: len(input_ids) >= 7])
    yield "invoke", llm.invoke(FRANCE, stop=["."])
    yield "stream", list(llm.stream("1, 2, 3, 4,", max_tokens=4))
    yield "async", asyncio.run(llm.ainvoke(FRANCE, max_tokens=1))
    yield "penalty", llm.invoke("red blue red blue red blue red", repeat_penalty=3, max_tokens=1) != " blue"
    yield "processor", llm.invoke(FRANCE, logits_processor=LogitsProcessorList([only_london]), max_tokens=2)
    yield "input_ids", [ids for _, ids in calls]
    yield "thread", calls[0][0]
    yield "criteria", llm.invoke(FRANCE, stopping_criteria=at_seven)
    yield "grammar", llm.invoke(FRANCE, grammar=LlamaGrammar.from_string('root ::= " " ("Lyon" | "Paris") "!"'))
    yield "tokens", [llm.get_num_tokens("<|im_end|> é"), tokenizer.decode(tokenizer.encode("<|im_end|> é"))]
    # The files that llama-cpp-python writes are read by the later runs.
    if when == "never":
        Path("llm.pickle").write_bytes(pickle.dumps(llm))
        Path("state.pickle").write_bytes(pickle.dumps(llm.client.save_state()))
    copy = pickle.loads(pickle.dumps(pickle.loads(Path("llm.pickle").read_bytes())))
    copy.client.load_state(pickle.loads(Path("state.pickle").read_bytes()))
    state = copy.client.save_state()
    yield "state", state.input_ids[: state.n_tokens].tolist()
    copy.streaming = False
    yield "pickled", copy.invoke(FRANCE, stop=["."])
    yield "classes", [type(llm.client).__module__, type(copy.client).__module__]


def langchain_chats():
    chat = ChatLlamaCpp(**GREEDY | {"n_ctx": 1024})
    yield "chat", chat.invoke(QUESTION, max_tokens=7).content
    ask = HumanMessage("What is the weather in Oslo?")
    chat.max_tokens = 48
    yield "structured", chat.with_structured_output(Weather).invoke([ask]).city
    if when == "before":
        first, *rest = chat.bind_tools([Weather], tool_choice="Weather").stream([ask])
        asking = sum(rest, first)
        (call,) = asking.tool_calls
        assert (call["name"], call["args"]) == ("Weather", {"city": "Oslo"}), call
        result = ToolMessage("17 degrees", tool_call_id=call["id"])
        answer = chat.bind_tools([Weather], tool_choice=False).invoke([ask, asking, result], max_tokens=8)
        assert answer.response_metadata["finish_reason"], answer
    yield "chat class", type(chat.client).__module__


def langchain_embeddings():
    embedder = LlamaCppEmbeddings(model_path=embedding_model, **COMMON)
    yield "vectors", [embedder.embed_query("A cat"), *embedder.embed_documents(["A dog", "A long text. " * 200])]
    yield "embedding class", type(embedder.client).__module__


def llama_index():
    llm = LlamaCPP(model_path=model, temperature=0, max_new_tokens=2, context_window=512, model_kwargs=COMMON)
    yield "complete", [llm.complete(FRANCE).text, list(llm.stream_complete(FRANCE))[-1].text]
    # The default prompt leaves a small model with a near-tie, which any other kernel may tip.
    llm.messages_to_prompt = lambda _: FRANCE
    yield "index chat", llm.chat([ChatMessage(content=QUESTION)]).message.content
    yield "context", [llm.metadata.context_window, llm.context_window]
    yield "index class", type(llm._model).__module__


answers = dict([*langchain_completions(), *langchain_chats(), *langchain_embeddings(), *llama_index()])
# Libraries swallow the errors of their telemetry.
assert not contacted, contacted
print(json.dumps(answers))
