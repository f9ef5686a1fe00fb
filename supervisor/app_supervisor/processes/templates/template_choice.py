"""Choose the template that has an app's frameworks, among those that descend from one base."""

from collections.abc import Iterable

from app_protos.process.shared_frameworks import NUMERIC
from app_supervisor.processes.templates.template_handle import TemplateHandle, TemplateStage


def steps(frameworks: frozenset[str]) -> list[frozenset[str]]:
    """Return the frameworks for each template in a chain.

    Numeric libraries get the last one to themselves.
    """
    return [step for step in dict.fromkeys([frameworks - NUMERIC, frameworks]) if step]


def less(frameworks: frozenset[str]) -> frozenset[str]:
    """Return fewer frameworks, to try next for an app that could not share these."""
    return frameworks - NUMERIC if frameworks & NUMERIC else frozenset()


def closest(base: TemplateHandle, living: Iterable[TemplateHandle], wanted: frozenset[str]) -> TemplateHandle:
    """Return a template that has or can still add all that is `wanted`, or else the best one to fork from."""
    numeric = bool(wanted & NUMERIC)
    candidates = [
        template
        for template in living
        if template.base is base and not (template.failure or template.app)
        if numeric or not template.frameworks & NUMERIC
    ]
    return max(candidates, key=lambda one: (serves(one, wanted), len(one.frameworks)), default=base)


def serves(template: TemplateHandle, wanted: frozenset[str]) -> bool:
    same_kind = bool(wanted & NUMERIC) == bool(template.frameworks & NUMERIC)
    return same_kind and (template.stage is TemplateStage.GATHERING or wanted <= template.frameworks)
