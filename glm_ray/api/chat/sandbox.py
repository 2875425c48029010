"""Jinja's sandbox, with fast paths for what a chat template does thousands of times in one prompt.

Each gives what the sandbox would. The sandbox's checks are most of what GLM's templates cost on a long history.
"""

from types import BuiltinMethodType
from typing import Any

from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_DATA_TYPES = frozenset({str, int, bool, list, dict, type(None)})  # unlike a method, these need no wrapping
_HARMLESS_METHODS = frozenset({(dict, "items"), (dict, "get"), (str, "strip"), (str, "split"), (str, "endswith")})
_MISSING = object()


class Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind, attribute) in _HARMLESS_METHODS:
            return getattr(obj, attribute)
        if (kind is Namespace or kind is LoopContext) and not attribute.startswith("_"):
            value = getattr(obj, attribute, _MISSING)
            if type(value) in _DATA_TYPES:
                return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_harmless = type(obj) is BuiltinMethodType and (type(obj.__self__), obj.__name__) in _HARMLESS_METHODS
        if not (is_harmless or type(obj) is Macro or obj is Namespace or obj is safe_range):
            return super().call(context, obj, *args, **kwargs)
        # Jinja passes these for functions that ask for the template's variables.
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        if type(obj) is Macro:
            return obj(context.eval_ctx, *args, **kwargs)
        return obj(*args, **kwargs)
