"""A plan's result as Markdown."""

from typing import TYPE_CHECKING

from blackboard.plans.markdown import block, bullets, table, text
from blackboard.plans.state import fields_of

if TYPE_CHECKING:
    from blackboard.plans.results import CitedClaim, PlanResult


def result_markdown(result: "PlanResult") -> str:
    nodes = [(name, node.state, node.attempts, node.reason) for name, node in result.nodes.items()]
    parts = [
        f"# {text(result.plan.mission)}",
        "The plan is complete." if result.complete else "The plan is not complete.",
        table(["Node", "Status", "Attempts", "Note"], nodes),
    ]
    for name, artifact in result.artifacts.items():
        provenance = result.provenance[name]
        rows = [
            (key, claim.path, _gist(result, claim), ", ".join(claim.cites + claim.sources))
            for key, claim in provenance.claims.items()
        ]
        parts += [
            f"## {text(name)}",
            block(artifact.content),
            text(
                f"By {artifact.node}. It cites {', '.join(artifact.cites)}, and so rests on "
                f"{', '.join(provenance.sources)}."
            ),
            table(["Id", "In", "Says", "Rests on"], rows),
        ]
    if missing := [name for name in result.plan.success if name not in result.artifacts]:
        parts += ["## Not delivered", bullets(missing)]
    if result.open_questions:
        parts += ["## Open questions", bullets(result.open_questions)]
    if result.dropped:
        parts.append("## Dropped attempts")
    for dropped in result.dropped:
        parts += [f"{text(dropped.node)}, attempt {dropped.attempt}:", bullets(dropped.faults)]
    return "\n\n".join(parts) + "\n"


def _gist(result: "PlanResult", claim: "CitedClaim") -> str:
    fields = fields_of(result.plan, claim.path)
    said = [name for name, part in fields.items() if part.kind in ("text", "policy")]
    return "; ".join(claim.content[name] for name in said if name in claim.content)
