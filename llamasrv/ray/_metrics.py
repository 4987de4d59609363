"""Merges the replicas' responses to `/metrics`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.datastructures import MutableHeaders
from starlette.types import Message


class ReplicaCollector(Collector):
    """Labels each series with its replica. A sum would fall when a replica ends, which looks like a reset."""

    def __init__(self, texts: Mapping[str, bytes]) -> None:
        self._texts = texts

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for replica, text in self._texts.items():
            for family in text_string_to_metric_families(text.decode()):
                joined = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    joined.add_sample(sample.name, sample.labels | {"replica": replica}, sample.value)
        return families.values()


def merge_scrapes(responses: Mapping[str, list[Message]]) -> list[Message]:
    """Merge the start and body messages of each replica, given by its id. An error response is passed on as it is."""
    for start, body in responses.values():
        if start["status"] != 200:
            return [start, body]
    text = generate_latest(ReplicaCollector({replica: body["body"] for replica, (_, body) in responses.items()}))
    MutableHeaders(scope=start)["content-length"] = str(len(text))
    return [start, {"type": "http.response.body", "body": text}]
