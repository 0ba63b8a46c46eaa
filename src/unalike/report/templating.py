"""Fill a page. Whatever is put in is escaped."""

from typing import Any

import jinja2

from unalike.core.units import amount, duration, epsilon, score


def fill(template: str, **values: Any) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("unalike.report"), autoescape=True)
    environment.filters.update(amount=amount, duration=duration, epsilon=epsilon, score=score)
    return environment.get_template(template).render(**values)
