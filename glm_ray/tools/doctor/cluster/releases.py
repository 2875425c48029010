"""Whether every node answers, and has the same software."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

from glm_ray.tools.doctor.cluster.nodes import Node, NodeError, names, outcome
from glm_ray.tools.doctor.cluster.survey import ABSENT, Survey, own_release
from glm_ray.tools.doctor.findings import Finding

_NODE_ADVICE = (
    "Read raylet.out in that node's Ray logs, and open Ray's ports between the nodes. "
    "If it is only busy, raise --timeout; otherwise restart it."
)
_RELEASE_ADVICE = "Use one image or environment on every node and for this command, and restart the nodes that change."


async def _survey(node: Node) -> dict[str, str]:
    with node.process(Survey) as process:
        return await process.call("releases")


def _comparison(package: str, nodes_by_release: dict[str, list[Node]], expected: str | None) -> Finding:
    [first, *others] = nodes_by_release
    if not others and first != ABSENT and expected in (None, first):
        return Finding(package, "ok", first)
    places = [f"{release} on {names(nodes)}" for release, nodes in nodes_by_release.items()]
    if expected:
        places.append(f"this command is {expected}")
    return Finding(package, "FAILED", "; ".join(places), _RELEASE_ADVICE)


async def check_releases(nodes: Sequence[Node]) -> tuple[list[Finding], list[Node]]:
    """Also returns the nodes on which the other checks can run: those that answer, with this command's glm-ray."""
    findings, expected = [], own_release()
    found: defaultdict[str, dict[str, list[Node]]] = defaultdict(dict)  # by package, and then by release
    for node, releases in zip(nodes, await asyncio.gather(*(outcome(_survey(node)) for node in nodes)), strict=True):
        if isinstance(releases, NodeError):
            findings.append(Finding("node", "FAILED", str(releases), _NODE_ADVICE))
            continue
        for package, release in releases.items():
            found[package].setdefault(release, []).append(node)
    for package, nodes_by_release in found.items():
        findings.append(_comparison(package, nodes_by_release, expected if package == "glm-ray" else None))
    return findings, found["glm-ray"].get(expected, [])
