"""The tools of one conversation, which may be deferred, added and withdrawn along the way."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace

from glm_ray.api.chat.tools import TOOL_NAME_PATTERN, Tool
from glm_ray.api.limits import MAX_TOOL_CHANGES, MAX_TOOLS
from glm_ray.errors import RequestError


class ToolRegistry:
    """Its methods return the text that tells the model of a change.

    That text stands where the change happened, so the list at the top of the prompt, and the cached prefix, stay.
    """

    def __init__(self, declared: list[Tool], chosen_names: list[str] | None, has_hosted_search: bool = False) -> None:
        """`chosen_names` are the tools that tool_choice names, which are never deferred."""
        self._declared = declared
        self._by_name = {tool.name: tool for tool in declared}
        self._names_not_shown = {tool.name for tool in declared if tool.is_deferred} - set(chosen_names or ())
        # Nothing here runs a hosted search, and if all tools are deferred there is none left to search with.
        if has_hosted_search or self._names_not_shown >= self._by_name.keys():
            self._names_not_shown.clear()
        self.listed = [tool.definition for tool in declared if tool.name not in self._names_not_shown]
        self._changes: dict[str, Tool | None] = {}  # None for a tool that was withdrawn
        self._num_changes = 0

    @property
    def available(self) -> list[Tool]:
        """A tool that the history added is never a reason to refuse, so its schema is enforced as far as it can be."""
        unchanged = [tool for tool in self._declared if tool.name not in self._changes]
        added = [
            replace(tool, is_strict=False, is_constrained=tool.is_strict)
            for tool in self._changes.values()
            if tool and re.fullmatch(TOOL_NAME_PATTERN, tool.name)
        ]
        return (unchanged + added)[-MAX_TOOLS:] if added else unchanged

    def show(self, names: Iterable[str]) -> str:
        """In the form that GLM-5.1 and later were trained on. A tool whose schema has been shown is only named."""
        lines = []
        for name in names:
            shown = {"name": name}
            if name in self._names_not_shown:
                self._names_not_shown.remove(name)
                function = self._by_name[name].definition["function"]
                shown = {key: value for key, value in function.items() if key != "strict"}
            lines.append(f"{json.dumps(shown, ensure_ascii=False)}\n")
        return f"<tools>\n{''.join(lines)}</tools>"

    def add(self, tools: list[Tool]) -> str:
        self._count_changes(len(tools))
        for tool in tools:
            known = self._by_name.get(tool.name)
            if known is not tool and known != tool:  # The first test spares a restored tool the slow second one.
                self._names_not_shown.add(tool.name)
            self._by_name[tool.name] = self._changes[tool.name] = tool
        return self.show(tool.name for tool in tools) if tools else ""

    def restore(self, names: list[str]) -> str:
        return self.add([self._by_name[name] for name in names if name in self._by_name])

    def remove(self, names: list[str]) -> str:
        self._count_changes(len(names))
        removed = [name for name in names if name in self._by_name and not self._is_withdrawn(name)]
        self._changes |= dict.fromkeys(removed, None)
        return f"[No longer available: {', '.join(removed)}.]" if removed else ""

    def remove_all_but(self, kept_names: set[str]) -> str:
        return self.remove([name for name in self._by_name if name not in kept_names])

    def _is_withdrawn(self, name: str) -> bool:
        return name in self._changes and self._changes[name] is None

    def _count_changes(self, count: int) -> None:
        """The body's size doesn't bound these: one short item can name a thousand tools."""
        self._num_changes += count
        if self._num_changes > MAX_TOOL_CHANGES:
            raise RequestError(f"The history changes its tools more than {MAX_TOOL_CHANGES} times.", param="tools")
