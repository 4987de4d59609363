"""Parts of the schemas and documents that the tests of constraints share."""

CLOSERS = ['"', "}", "]", ","]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}
