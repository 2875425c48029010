"""The fields in which vLLM's and SGLang's clients ask for the shape of an answer."""

from typing import Any

from pydantic import ValidationError

from glm_ray.api.grammars.grammar import Shape
from glm_ray.api.protocols.fields import ApiModel
from glm_ray.api.protocols.structured_outputs import StructuredOutputs
from glm_ray.errors import RequestError, describe

_MEMBERS = {  # of structured_outputs, for which these fields stand
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
}


class ConstraintFields(ApiModel):
    structured_outputs: StructuredOutputs | None = None

    @property
    def has_constraints(self) -> bool:
        return bool(self.structured_outputs or self._shorthands())

    def only_constraint(self, *own: Shape | None) -> Shape | None:
        """`own` are from the protocol's own fields."""
        shapes = [*own, self.structured_outputs and self.structured_outputs.constraint("structured_outputs")]
        for field, value in self._shorthands().items():
            try:
                shapes.append(StructuredOutputs.model_validate({_MEMBERS[field]: value}).constraint(field))
            except ValidationError as error:
                raise RequestError(f"Invalid request. In {field}, {describe(error)}.", param=field) from None
        given = [shape for shape in shapes if shape]
        if len(given) > 1:
            message = f"{given[0].field} and {given[1].field} both shape the answer: give only one of them."
            raise RequestError(message, param=given[1].field)
        return given[0] if given else None

    def _shorthands(self) -> dict[str, Any]:
        given = self.model_extra or {}
        return {field: given[field] for field in _MEMBERS if field in given}
