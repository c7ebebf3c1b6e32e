"""The reader for SKOS vocabularies in RDF/XML or Turtle."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from rdflib import DCTERMS, OWL, RDF, RDFS, SKOS, Graph, Namespace, URIRef
from rdflib.term import Node

from hdlflow.errors import InputError
from hdlflow.io.content import FileContent
from hdlflow.runtime.console import suppress_logging

_SKOS_XL = Namespace("http://www.w3.org/2008/05/skos-xl#")
_XML_PATTERN = re.compile(
    rb"\W{0,99}?<(?:\?xml|!--|!DOCTYPE|(?:\w+:)?RDF\b)|\xff\xfe<|\xfe\xff\x00<"
)


def read_skos(
    content: FileContent, language: str
) -> tuple[list[tuple[str, str, str]], list[tuple[str, list[str]]]]:
    """Return (id, parent, name) for each edge, and each alias with its node ids.

    Names are in `language` where available. The aliases are the URIs, the synonyms, and the
    spellings of deprecated concepts, which stand for their replacements.
    """
    graph = _parse_graph(content)
    parents = _find_parents(graph)
    # A concept that is referenced but is never a subject belongs to another scheme.
    linked = {*parents, *(parent for nodes in parents.values() for parent in nodes)}
    described = {node for node in linked if (node, None, None) in graph}
    concepts = sorted({*graph.subjects(RDF.type, SKOS.Concept), *described}, key=str)
    deprecated = {
        concept
        for concept, value in graph.subject_objects(OWL.deprecated)
        if str(value).lower() in ("true", "1")
    }
    concepts += sorted(deprecated - set(concepts), key=str)
    node_ids = dict(zip(concepts, _select_ids(graph, concepts), strict=True))
    current = node_ids.keys() - deprecated
    if not current:
        raise InputError(f"{content.name} contains no SKOS concepts.")

    def resolve(nodes: Iterable[Node], get_next: Callable[[Node], Iterable[Node]]) -> list[str]:
        """Return the ids of the nearest current concepts, passing through deprecated ones."""
        pending, visited = set(nodes), set()
        while pending:
            visited |= pending
            pending = {step for node in pending & deprecated for step in get_next(node)} - visited
        return sorted(node_ids[node] for node in visited & current)

    edges, aliases = [], []
    for concept, node_id in node_ids.items():
        labels = _get_labels(graph, concept, "prefLabel") or graph.objects(concept, RDFS.label)
        name = _select_name(labels, language)
        # Some vocabularies prefix the name with the id: "E52 - Monetary Policy".
        if name.startswith(node_id) and (separator := re.match(" ?[-–:] ", name[len(node_id) :])):
            name = name[len(node_id) + separator.end() :]
        spellings = [concept, *_get_labels(graph, concept, "altLabel")]
        if concept in deprecated:
            spellings += [node_id, name]
        else:
            parent_ids = resolve(parents.get(concept, ()), lambda node: parents.get(node, ()))
            edges += [(node_id, parent_id, name) for parent_id in parent_ids or [""]]
        targets = resolve([concept], lambda node: graph.objects(node, DCTERMS.isReplacedBy))
        aliases += [(str(spelling), targets) for spelling in spellings if spelling and targets]
    return edges, aliases


def _find_parents(graph: Graph) -> dict[Node, set[Node]]:
    """Return each concept's parents. One without `broader` gets its nearest transitive ones."""
    parents = _collect_links(graph, SKOS.broader, SKOS.narrower)
    ancestors = _collect_links(graph, SKOS.broaderTransitive, SKOS.narrowerTransitive)
    for concept, nodes in ancestors.items():
        indirect = [ancestors.get(node, set()) | parents.get(node, set()) for node in nodes]
        parents.setdefault(concept, nodes.difference(*indirect))
    return parents


def _collect_links(graph: Graph, up: URIRef, down: URIRef) -> dict[Node, set[Node]]:
    links: dict[Node, set[Node]] = {}
    for child, parent in graph.subject_objects(up):
        links.setdefault(child, set()).add(parent)
    for parent, child in graph.subject_objects(down):
        links.setdefault(child, set()).add(parent)
    return links


def _get_labels(graph: Graph, concept: Node, kind: str) -> list[Any]:
    """Return the SKOS and SKOS-XL labels of a `kind` such as "prefLabel"."""
    extended = graph.objects(concept, _SKOS_XL[kind] / _SKOS_XL.literalForm)
    return [*graph.objects(concept, SKOS[kind]), *extended]


def _parse_graph(content: FileContent) -> Graph:
    raw_bytes = content.read_bytes()
    syntax = "xml" if _XML_PATTERN.match(raw_bytes) else "turtle"
    try:
        data = raw_bytes if syntax == "xml" else "".join(content.iter_lines())
        with suppress_logging("rdflib"):
            return Graph().parse(data=data, format=syntax, publicID="file:///")
    # rdflib's parsers have no common base exception, and report some errors by assertions.
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{content.name} is not valid RDF/XML or Turtle: {cause}") from error


def _select_ids(graph: Graph, concepts: list[Node]) -> list[str]:
    """Return the first that are unique of the notations, the URIs' local names and the URIs."""
    uris = [str(concept) for concept in concepts]
    local_names = [re.split("[/#]", uri.rstrip("/"))[-1] for uri in uris]
    notations = [
        min(map(str, graph.objects(concept, SKOS.notation)), default="").strip() or local_name
        for concept, local_name in zip(concepts, local_names, strict=True)
    ]
    unique = (ids for ids in (notations, local_names) if all(ids) and len(set(ids)) == len(ids))
    return next(unique, uris)


def _select_name(labels: Iterable[Node], language: str) -> str:
    """Return the label in `language`, else in English, else without a language tag, else any."""

    def get_sort_key(label: Node) -> tuple[bool, bool, bool, str]:
        tag = (getattr(label, "language", None) or "").lower().partition("-")[0]
        return tag != language, tag != "en", tag != "", str(label)

    return " ".join(str(min(labels, key=get_sort_key, default="")).split())
