from typing import Any
class Speculation:
    def __getattr__(self, name: str) -> Any: raise NotImplementedError
