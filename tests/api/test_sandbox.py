"""The fast paths give what Jinja's own sandbox does, refusals included."""

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from glm_ray.api.chat.sandbox import Sandbox

MESSAGE = {
    "role": "user",
    "content": None,
    "items": 1,
    "pop": 2,
    "_private": 3,
    "__class__": 4,
    "text": "{0.__class__}",
}


def outcome(environment, source):
    try:
        return environment().from_string(source).render(m=dict(MESSAGE))
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize(
    "source",
    [
        *(f"{{{{ m.{name} is defined }}}} {{{{ m.{name} is number }}}}" for name in [*MESSAGE, "absent", "clear"]),
        "{{ m.role }} {{ m.content }} {{ m.items() | list }} {{ m.get('role') }}",
        "{% for x in 'a' %}{{ m.role.strip('u') }} {{ m.role.split(sep='e') }} {{ m.role.endswith('r') }}{% endfor %}",
        "{{ m.role.strip.__self__ }} {{ m.items.__class__ }} {{ m.role.strip(1) }}",
        "{% for x in range(2) %}{{ range(x, 3) | list }}{% endfor %}",
        "{{ range(10 ** 6) }}",
        "{{ m.absent.deeper }}",
        "{{ m.pop('role') }}",
        "{{ m.text.format(m) }}",
        "{% set n = namespace(m, b=[1]) %}{% set n.b = n.b + [2] %}{{ n.role }} {{ n.b }} {{ n.absent is defined }}",
        "{% set n = namespace(_a=1) %}{{ n._a }} {{ n._Namespace__attrs }} {{ n.__class__ }}",
        "{% set n = namespace(f=m.text.format) %}{{ n.f(m) }}",
        "{% set n = namespace(b=[1]) %}{{ n.b.append(2) }}",
        "{% for x in 'ab' %}{{ loop.index0 }}{{ loop.last }}{{ loop.previtem }}{{ loop.cycle(1, 2) }}{% endfor %}",
        "{% for x in 'ab' %}{{ loop._length }} {{ loop._current }} {{ namespace(a=x, context=1, obj=2) }}{% endfor %}",
        "{% macro f(obj, self_=2) %}{{ obj }}{{ varargs }}{{ kwargs }}{% endmacro %}"
        "{% for x in 'a' %}{{ f(obj=x, context=3) }}{% endfor %}{% block b %}{{ f(1, 2, 3) }}{% endblock %}",
        "{% macro f() %}<{{ caller() }}>{% endmacro %}"
        "{% autoescape true %}{% call f() %}&{% endcall %}{% endautoescape %}",
        "{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}",
    ],
)
def test_a_template_fares_as_in_jinjas_sandbox(source):
    assert outcome(Sandbox, source) == outcome(ImmutableSandboxedEnvironment, source)
