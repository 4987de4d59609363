"""Generates short chat requests whose right answers are known by construction.

Each kind of task has four subjects and four wordings. Every four tasks of a kind hold each subject and each wording
once, and every sixteen hold each pairing, so any run that stops early is balanced.
"""

from __future__ import annotations

import json
import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from random import Random
from typing import Any, Literal

from llamasrv.profiling.client import Json

Kind = Literal["extraction", "classification", "tools", "copying", "choices"]

VARIANTS = 4
# Every pairing of a subject and a wording has enough different prompts for this many tasks of one kind.
MAX_TASKS = 500
# Room for indented JSON or a short preamble, so that no server loses for its layout.
MAX_TOKENS = 64
MAX_LABEL_TOKENS = 16
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def _words(text: str) -> list[str]:
    return text.split()


NAMES = _words("Alice Bruno Chen Dara Elena Farid Grace Hugo Ines Jonas Keiko Liam Maria Noah Olga Priya Rosa Tomas")
CITIES = _words("Oslo Lima Cairo Tokyo Dublin Madrid Nairobi Toronto Vienna Sydney Lisbon Denver Seoul Prague Hanoi")
JOBS = _words("nurse pilot baker teacher plumber dentist lawyer farmer")
GOODS = _words("lamp kettle jacket phone chair camera printer backpack watch keyboard blender tent")
NOUNS = {
    "animal": _words("horse tiger rabbit whale sparrow camel otter zebra goat frog wolf eagle"),
    "fruit": _words("apple banana cherry mango peach lemon grape plum pear melon apricot papaya"),
    "vehicle": _words("truck bus tram bicycle tractor van scooter taxi ferry train yacht jeep"),
}
OPINIONS = {
    "positive": ["I love this {}.", "This {} works perfectly.", "The best {} I ever had.", "What a wonderful {}!"],
    "negative": ["I hate this {}.", "This {} broke in a day.", "The worst {} I ever had.", "What a terrible {}!"],
}
SENTENCES = {
    "English": ["{} is reading a book in the garden.", "Tomorrow {} will buy some bread."],
    "French": ["{} lit un livre dans le jardin.", "Demain, {} achètera du pain."],
    "German": ["{} liest ein Buch im Garten.", "Morgen wird {} etwas Brot kaufen."],
    "Spanish": ["{} está leyendo un libro en el jardín.", "Mañana {} comprará pan."],
}
TOPICS = {
    "sports": ["{} won the football match.", "The tennis final was played in {}."],
    "weather": ["Heavy rain is expected in {}.", "It will be cold and windy in {}."],
    "finance": ["Share prices fell sharply in {}.", "Banks in {} raised their interest rates."],
}
NON_ASCII = _words("café Zürich naïve señor Kraków smörgås façade São crème Málaga über 東京 Москва €20")
CURRENCIES = {"EUR": "euros", "JPY": "yen", "GBP": "pounds"}


@dataclass(frozen=True)
class Task:
    """The body of a chat completion request, and its right answer.

    That is a call if the body has tools, a JSON value if it has a schema, one of any `labels`, or else text to repeat.
    """

    kind: Kind
    wording: int
    body: Json
    expected: Any
    labels: tuple[str, ...] = ()


def _object(properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _tool(name: str, description: str, /, **parameters: Json) -> Json:
    schema = {"type": "object", "properties": parameters, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


# Every task offers the same tools, which keeps their long prefix cached.
TOOLS = [
    _tool("get_weather", "Get a city's weather.", city=STRING),
    _tool("set_timer", "Start a timer.", minutes=INTEGER),
    _tool("call_contact", "Phone a person.", name=STRING),
    _tool("convert_dollars", "Convert US dollars.", amount=INTEGER, currency={**STRING, "enum": list(CURRENCIES)}),
]


def _body(prompt: str, *, system: str | None = None, properties: Json | None = None, **fields: Any) -> Json:
    """Return a greedy request without thinking. With `properties`, the answer must be an object of those."""
    opening = [{"role": "system", "content": system}] if system else []
    if properties:
        schema = {"name": "answer", "strict": True, "schema": _object(properties)}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return {
        "messages": [*opening, {"role": "user", "content": prompt}],
        "temperature": 0,
        "max_tokens": MAX_TOKENS,
        "chat_template_kwargs": {"enable_thinking": False},
        **fields,
    }


def _listed(words: Sequence[str], conjunction: str) -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}"


def _code(random: Random) -> str:
    return f"{''.join(random.choices(string.ascii_uppercase, k=2))}-{random.randrange(100, 1000)}"


def _extraction(random: Random, subject: int, wording: int) -> Task:
    (name, other), city = random.sample(NAMES, 2), random.choice(CITIES)
    age, job, code = random.randrange(18, 90), random.choice(JOBS), _code(random)
    # Mostly strings: a grammar allows anything inside one, so that is where a derailed model shows.
    subjects: list[tuple[str, Json]] = [
        (f"{name} lives in {city}.", {"name": name, "city": city}),
        (f"{name} is a {job}, and is {age} years old.", {"name": name, "job": job, "age": age}),
        (f"{name} booked with the code {code}.", {"name": name, "code": code}),
        (f"The guests in {city} were {name} and {other}.", {"city": city, "guests": [name, other]}),
    ]
    text, expected = subjects[subject]
    schemas: dict[type, Json] = {str: STRING, int: INTEGER, list: {"type": "array", "items": STRING}}
    properties = {key: schemas[type(value)] for key, value in expected.items()}
    fields, keys = _listed(list(expected), "and"), _listed([f'"{key}"' for key in expected], "and")
    system, prompt = [
        (None, f"{text} Extract the {fields} as JSON."),
        (None, f"Give the {fields} from this text in JSON.\n\n{text}"),
        (None, f"Text: {text}\nReply with a JSON object that has the keys {keys}."),
        (f"Turn the user's text into JSON with the keys {keys}.", text),
    ][wording]
    return Task("extraction", wording, _body(prompt, system=system, properties=properties), expected)


def _classification(random: Random, subject: int, wording: int) -> Task:
    aspect, examples, fillers = [
        ("sentiment", OPINIONS, GOODS),
        ("language", SENTENCES, NAMES),
        ("topic", TOPICS, CITIES),
        ("category", NOUNS, [""]),
    ][subject]
    labels = tuple(examples)
    label = random.choice(labels)
    text = random.choice(examples[label]).format(random.choice(fillers))
    options = _listed(labels, "or")
    prompt = [
        f'Is the {aspect} of "{text}" {options}? Answer with one word.',
        f"Name the {aspect} in one word: {options}.\n\n{text}",
        f'Classify the {aspect} of "{text}" as {options}. Answer in JSON.',
        f'Text: {text}\nReply with JSON whose "{aspect}" is {options}.',
    ][wording]
    if "JSON" in prompt:
        body = _body(prompt, properties={aspect: {**STRING, "enum": list(labels)}})
        return Task("classification", wording, body, {aspect: label})
    return Task("classification", wording, _body(prompt, max_tokens=MAX_LABEL_TOKENS), label, labels)


def _tool_call(random: Random, subject: int, wording: int) -> Task:
    city, name, number = random.choice(CITIES), random.choice(NAMES), random.randrange(2, 60)
    currency, when = random.choice(list(CURRENCIES)), random.choice(["", " now", " right away"])
    subjects: list[tuple[str, Json]] = [
        (f"check the weather in {city}", {"city": city}),
        (f"set a timer for {number} minutes", {"minutes": number}),
        (f"phone {name}", {"name": name}),
        (f"convert {number} dollars to {CURRENCIES[currency]}", {"amount": number, "currency": currency}),
    ]
    action, arguments = subjects[subject]
    prompt, choice = [
        (f"Please {action}{when}.", "auto"),
        (f"Can you {action}{when}?", "auto"),
        (f"Use a tool to {action}{when}.", "auto"),
        (f"I need you to {action}{when}.", "required"),
    ][wording]
    expected = {"name": TOOLS[subject]["function"]["name"], "arguments": arguments}
    return Task("tools", wording, _body(prompt, tools=TOOLS, tool_choice=choice), expected)


def _copying(random: Random, subject: int, wording: int) -> Task:
    first, second, third = random.sample(GOODS, 3)
    text = [
        f"{_code(random)}/{random.randrange(10**4, 10**5)}",
        # Prompt lookup drafts the wrong word after the repeated ones.
        f"the red {first}, the red {second}, the red {third}",
        " ".join(random.sample(NON_ASCII, 3)),
        f'{first}["{second}"] = {random.randrange(100)}',
    ][subject]
    prompt = [
        f"Repeat this exactly, and write nothing else:\n{text}",
        f"{text}\n\nCopy the line above, with no other words.",
        f"Input: ok 12\nOutput: ok 12\nInput: {text}\nOutput:",
        f'Copy this line exactly into the "text" of a JSON object:\n{text}',
    ][wording]
    if "JSON" in prompt:
        return Task("copying", wording, _body(prompt, properties={"text": STRING}), {"text": text})
    return Task("copying", wording, _body(prompt), text)


def _choice(random: Random, subject: int, wording: int) -> Task:
    """Return a choice among labels, which a constraint can bias by the tokens that each label starts with."""
    verdict, good, name = random.randrange(2), random.choice(GOODS), random.choice(NAMES)
    review = f"{name} writes: {random.choice(list(OPINIONS.values())[verdict]).format(good)}"
    labels = [("good", "bad"), ("happy", "unhappy"), ("positive", "negative"), ("likes it", "hates it")][subject]
    prompt = f"Is this review {_listed([f'{label!r}' for label in labels], 'or')}? {review}"
    if wording < 2:
        prompt += ["", "\nAnswer with the label alone."][wording]
        return Task("choices", wording, _body(prompt, choices=list(labels)), labels[verdict])
    if wording == 2:
        body = _body(prompt, properties={"label": {**STRING, "enum": list(labels)}})
        return Task("choices", wording, body, {"label": labels[verdict]})
    tools = [_tool(label.replace(" ", "_"), f"Label a review as {label!r}.") for label in labels]
    body = _body(prompt, tools=tools, tool_choice="required", parallel_tool_calls=False)
    return Task("choices", wording, body, {"name": tools[verdict]["function"]["name"], "arguments": {}})


GENERATORS: dict[Kind, Callable[[Random, int, int], Task]] = {
    "extraction": _extraction,
    "classification": _classification,
    "tools": _tool_call,
    "copying": _copying,
    "choices": _choice,
}


def _distinct_tasks(kind: Kind, seed: int) -> Iterator[Task]:
    """Yield tasks of one kind. None repeats, since a repeat would count as new evidence."""
    random, seen = Random(f"{kind} {seed}"), set[str]()
    for index in count():
        subject, wording = (index + index // VARIANTS) % VARIANTS, index % VARIANTS
        while True:
            task = GENERATORS[kind](random, subject, wording)
            if (prompt := json.dumps(task.body["messages"])) not in seen:
                break
        seen.add(prompt)
        yield task


def generate_rounds(kinds: Sequence[Kind], n_tasks: int, seed: int) -> list[list[Task]]:
    """Return `n_tasks` of each kind, in rounds that hold each wording of each kind once. The last may be short."""
    tasks = [list(islice(_distinct_tasks(kind, seed), n_tasks)) for kind in kinds]
    result = []
    for start in range(0, n_tasks, VARIANTS):
        result.append([task for of_kind in tasks for task in of_kind[start : start + VARIANTS]])
        # The next round starts with the kind whose prefix is cached.
        tasks.reverse()
    return result
