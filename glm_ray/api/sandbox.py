"""Jinja's sandbox, with short ways for what a chat template does thousands of times in one prompt.

Each gives what the sandbox would. Its own checks take most of the time that GLM's templates need for a long history.
"""

from typing import Any

from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_DATA_TYPES = frozenset({str, int, bool, list, dict, type(None)})  # unlike a method, these need no wrapping


class Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind is Namespace or kind is LoopContext) and not attribute.startswith("_"):
            value = getattr(obj, attribute, self)
            if type(value) in _DATA_TYPES:
                return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(obj) is not Macro and obj is not Namespace:
            return super().call(context, obj, *args, **kwargs)
        # Jinja passes these for functions that ask for the template's variables.
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return Namespace(*args, **kwargs) if obj is Namespace else obj(context.eval_ctx, *args, **kwargs)
