"""Tools and arguments that every format must carry."""


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def record(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


STRING, INTEGER = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 9}
SEARCH = record(
    ["count", "query"],
    count=INTEGER,
    exact={"type": "boolean"},
    near={"$ref": "#/$defs/Place"},
    note={"anyOf": [STRING, {"type": "null"}]},
    query=STRING,
    tags={"type": "array", "items": STRING, "maxItems": 2},
    unit={"type": "string", "enum": ["m", "mile"]},
) | {"$defs": {"Place": record(["name"], inside={"$ref": "#/$defs/Place"}, name={"type": "string", "maxLength": 9})}}
TOOLS = [tool("search", SEARCH, description="Search the web.", strict=True), tool("search_again"), tool("now")]
ARGUMENTS = {
    "count": 3,
    "exact": True,
    "near": {"inside": {"name": "Norge"}, "name": "Oslo"},
    "note": None,
    "query": 'a "b" \\ {c}: [d],\n<e> é🦩 ',
    "tags": ["12", ""],
    "unit": "mile",
}
ASK = [{"role": "user", "content": "Look it up."}]
