"""Says what to do about keys that are another server's, or that stand in the wrong section of a Serve config."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from glm_ray.config.foreign_keys import advice_for, respelt

ARGS = "under the application's `args`"
USER_CONFIG = "under `user_config` of the Admission deployment"
TOP = "at the top of a Serve config"
SERVE_SECTIONS = {
    "under `http_options`, at the top of a Serve config": ("host", "port"),
    TOP: ("http_options", "applications", "proxy_location"),
    "in the application, beside `args`": ("name", "route_prefix", "import_path", "runtime_env", "deployments"),
    "in an entry of the application's `deployments`": ("num_replicas", "autoscaling_config", "user_config"),
    "under the application's `runtime_env`": ("env_vars",),
}
Sections = Mapping[str, Collection[str]]  # the keys of each place


def _as_key(key: str, value: Any) -> str:
    return f"`{key}: {value if isinstance(value, str) else json.dumps(value, default=str)}`"


def pool_place(role: str) -> str:
    return f"under the application's `args.{role}`"


def stray_keys(values: Any, sections: Sections, place: str | None = None, prefix: str = "") -> dict[str, str]:
    """Advice by key, for the keys of `values` that there is any for. `place` is the section that they stand in.

    The keys that it advises for that section get `prefix`.
    """

    def spell_here(key: str, value: Any) -> str:
        return _as_key(prefix + key, value)

    found, ours = {}, [key for keys in sections.values() for key in keys]
    for key, value in values.items() if isinstance(values, dict) else ():
        name = str(key).lstrip("-").replace("-", "_")
        advice = advice_for(name if name in ours else respelt(name, ours), value)
        names = advice.settings.keys() if advice else {name}
        home = next((home for home, keys in sections.items() if names & set(keys)), place)
        if advice:
            found[key] = advice.text(spell_here) if home == place else f"{advice.text(_as_key)} {home}"
        elif (path := re.fullmatch(r"(prefill|decode)[._](\w+)", name)) and path[2] in sections[ARGS]:
            found[key] = f"write it as a section, {path[1]}: {{{path[2]}: ...}}, {ARGS}"
        elif home != place:
            found[key] = f"belongs {home}" if name == key else f"belongs {home}, as {name}"
    return found


def bad_settings_message(findings: list[str]) -> str:
    if len(findings) == 1:
        return f"Bad setting. {findings[0]}."
    return "Bad settings." + "".join(f"\n  {finding}." for finding in findings)
