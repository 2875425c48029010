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

    def __init__(self, declared: list[Tool], chosen: list[str] | None, has_hosted_search: bool = False) -> None:
        """Tools that tool_choice names aren't deferred. With a hosted search none is, since nothing here runs it."""
        self._declared, self._by_name = declared, {tool.name: tool for tool in declared}
        self._unseen = {tool.name for tool in declared if tool.is_deferred} - {*(chosen or ())}
        if has_hosted_search or self._unseen >= self._by_name.keys():  # or no tool is left to search with
            self._unseen.clear()
        self.listed = [tool.definition for tool in declared if tool.name not in self._unseen]
        self._changes: dict[str, Tool | None] = {}
        self._num_changes = 0

    @property
    def available(self) -> list[Tool]:
        """One that the history added is never a reason to refuse, so its schema is enforced as far as it can be."""
        kept = [tool for tool in self._declared if tool.name not in self._changes]
        changed = [
            replace(tool, is_strict=False, is_constrained=tool.is_strict)
            for tool in self._changes.values()
            if tool and re.fullmatch(TOOL_NAME_PATTERN, tool.name)
        ]
        return (kept + changed)[-MAX_TOOLS:] if changed else kept

    def show(self, names: Iterable[str]) -> str:
        """In the form that GLM-5.1 and later were trained on. A tool whose schema has been shown is only named."""
        lines = []
        for name in names:
            shown = {"name": name}
            if name in self._unseen:
                self._unseen.remove(name)
                function = self._by_name[name].definition["function"]
                shown = {key: value for key, value in function.items() if key != "strict"}
            lines.append(f"{json.dumps(shown, ensure_ascii=False)}\n")
        return f"<tools>\n{''.join(lines)}</tools>"

    def add(self, tools: list[Tool]) -> str:
        self._count(len(tools))
        for tool in tools:
            if (known := self._by_name.get(tool.name)) is not tool and known != tool:
                self._unseen.add(tool.name)
            self._by_name[tool.name] = self._changes[tool.name] = tool
        return self.show(tool.name for tool in tools) if tools else ""

    def restore(self, names: list[str]) -> str:
        return self.add([self._by_name[name] for name in names if name in self._by_name])

    def remove(self, names: list[str]) -> str:
        self._count(len(names))
        names = [name for name in names if name in self._by_name and self._changes.get(name, True)]
        self._changes |= dict.fromkeys(names)
        return f"[No longer available: {', '.join(names)}.]" if names else ""

    def remove_all_but(self, kept: set[str]) -> str:
        return self.remove([name for name in self._by_name if name not in kept])

    def _count(self, changes: int) -> None:
        """One short item can name a thousand tools."""
        self._num_changes += changes
        if self._num_changes > MAX_TOOL_CHANGES:
            raise RequestError(f"The history changes its tools more than {MAX_TOOL_CHANGES} times.", param="tools")
