import sys
from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


@tool
def weather(city: Literal["Oslo"]) -> str:
    """The weather in a city."""
    return f"Rain in {city}"


class Place(BaseModel):
    city: Literal["Oslo"]


for use_responses_api in (False, True):
    chat = ChatOpenAI(
        base_url=f"{sys.argv[1]}/v1",
        api_key="none",
        model="any",
        temperature=0,
        max_tokens=48,
        use_responses_api=use_responses_api,
    )
    question = HumanMessage("How is the weather in Oslo?")
    forced = chat.bind_tools([weather], tool_choice="weather")
    first, *rest = forced.stream([question])
    for message in (forced.invoke([question]), sum(rest, first)):
        (call,) = message.tool_calls
        assert (call["name"], call["args"]) == ("weather", {"city": "Oslo"}), call
    # So small a model may ignore the result, so the prompt's length shows that it arrived.
    result = weather.invoke(call)
    longer = result.model_copy(update={"content": result.content + " and wind"})
    answering = chat.bind_tools([weather], tool_choice="none", max_tokens=1)
    counts = [answering.invoke([question, message, last]).usage_metadata["input_tokens"] for last in (result, longer)]
    assert counts[1] == counts[0] + 2, counts
    assert chat.with_structured_output(Place).invoke("Name a city.") == Place(city="Oslo")
