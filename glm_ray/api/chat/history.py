"""Builds the messages that a template takes, from the items of any protocol.

A client resends its history with every turn, so one refusal of a past item would end the conversation. Only the turn
that is to be answered can be refused for what it holds.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from glm_ray.api.chat.tools import Json
from glm_ray.api.json_text import as_object, count_values
from glm_ray.api.limits import MAX_MESSAGES, MAX_PARALLEL_CALLS, MAX_VALUES
from glm_ray.errors import RequestError

_NO_RESULT = "[This call has no result.]"


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str = ""  # that a result answers
    extras: Json = field(default_factory=dict)  # for the template
    num_hosted_results: int = 0  # that answer its calls

    def message(self) -> Json:
        message = self.extras | {"role": self.role, "content": "".join(self.texts)}
        if self.role == "tool":
            message["tool_call_id"] = self.call_id
        if self.thoughts:
            message["reasoning_content"] = "".join(self.thoughts)
        return message | ({"tool_calls": self.calls} if self.calls else {})


class History:
    def __init__(self, request_field: str) -> None:
        self._field, self._turns = request_field, list[_Turn]()
        self._unreadable: str | None = None  # the type of a part that the model would need now
        self._follows_results = False
        self._num_values = 0  # in calls' arguments
        self._answer: _Turn | None = None  # the last, while nothing but hosted tools' results has followed it

    def system(self, text: str, extras: Json | None = None) -> None:
        """It stays where it is: moving it to the front would change the cached prefix."""
        self._add(_Turn("system", [text], extras=extras or {}))

    def user(self, text: str, unreadable: str | None = None, extras: Json | None = None) -> None:
        """Agents pass on a tool's images in user messages just after the results."""
        self._unreadable = None if self._follows_results else unreadable
        self._follows_results &= unreadable is not None
        self._add(_Turn("user", [text], extras=extras or {}))

    def result(self, call_id: str, text: str, extras: Json | None = None) -> None:
        self._unreadable, self._follows_results = None, True
        self._add(_Turn("tool", [text], call_id=call_id, extras=extras or {}))

    def hosted_result(self, call_id: str, text: str) -> None:
        """Another server ran this tool in the middle of an answer."""
        answer = self._answer
        self.result(call_id, text)
        if answer:
            answer.num_hosted_results += 1
            self._answer = answer

    def assistant(self, extras: Json | None = None) -> None:
        self._unreadable, self._follows_results = None, False
        self._add(_Turn("assistant", extras=extras or {}))

    def think(self, text: str) -> None:
        """A template prints thoughts, then text, then calls. Whatever comes in another order begins a new message."""
        turn = self._assistants_turn()
        if text.strip() and (turn.texts or turn.calls):
            self.assistant()
        self._turns[-1].thoughts.append(text)

    def say(self, text: str, is_new_message: bool = False) -> None:
        turn = self._assistants_turn()
        if text.strip() and (turn.calls or (is_new_message and turn.texts)):
            self.assistant()
        self._turns[-1].texts += [text] if text else []

    def call(self, call_id: str, name: str, arguments: Any) -> None:
        """It joins any calls that still wait for the client, whose results will come together."""
        answer, function = self._answer, {"name": name, "arguments": self._parsed(arguments)}
        turn = answer if answer and len(answer.calls) > answer.num_hosted_results else self._assistants_turn()
        turn.calls.append({"id": call_id, "type": "function", "function": function})

    def messages(self) -> list[Json]:
        if self._unreadable:
            raise self._refusal(
                f"the last user turn holds {self._unreadable[:64]!r}, but this server takes text only: send its text, "
                "a file in UTF-8, or a description"
            )
        turns = _paired(self._turns)
        if not turns:
            raise self._refusal("there is nothing to answer")
        in_a_row = (len(list(run)) for role, run in groupby(turn.role for turn in turns) if role == "tool")
        calls = [len(turn.calls) for turn in turns]
        if (most := max(max(calls), max(in_a_row, default=0))) > MAX_PARALLEL_CALLS:
            raise self._refusal(f"one turn has {most} calls or results, and the most is {MAX_PARALLEL_CALLS}")
        if (most := max(sum(calls), len(turns))) > MAX_MESSAGES:
            raise self._refusal(f"there are {most} calls, or messages and results, and the most is {MAX_MESSAGES}")
        return [turn.message() for turn in turns]

    def _parsed(self, arguments: Any) -> Json:
        """The body's limit on values didn't count those within strings. Past as many again, they stay text."""
        if isinstance(arguments, str):
            self._num_values += count_values(arguments.encode())
            if self._num_values > MAX_VALUES:
                return {"arguments": arguments}
        return as_object(arguments)

    def _add(self, turn: _Turn) -> None:
        self._turns.append(turn)
        self._answer = turn if turn.role == "assistant" else None

    def _assistants_turn(self) -> _Turn:
        if not self._turns or self._turns[-1].role != "assistant":
            self.assistant()
        return self._turns[-1]

    def _refusal(self, cause: str) -> RequestError:
        return RequestError(f"In {self._field}, {cause}.", param=self._field)


def _paired(turns: list[_Turn]) -> list[_Turn]:
    """Templates print no ids, so the model pairs results with calls by position. Clients send them as they finish."""
    paired: list[_Turn] = []
    calls: list[Json] = []
    earlier_names: dict[str, str] = {}  # by id
    for is_assistant, run in groupby(turns, lambda turn: turn.role == "assistant"):
        own = list(run)
        if is_assistant:
            earlier_names |= {made["id"]: made["function"]["name"] for made in calls if made["id"]}
            calls = [made for turn in own for made in turn.calls]
        elif results := [turn for turn in own if turn.role == "tool"]:
            first = next(index for index, turn in enumerate(own) if turn.role == "tool")
            results = _in_order(results, [made["id"] for made in calls], earlier_names)
            own[first:] = results + [turn for turn in own[first:] if turn.role != "tool"]
        paired += own
    return paired


def _in_order(results: list[_Turn], call_ids: list[str], earlier_names: dict[str, str]) -> list[_Turn]:
    """A result for each call, up to the last that has one, and then those that answer none of these calls.

    Where an id is repeated, missing or unknown, the order in which the results came decides.
    """
    waiting = defaultdict[str, deque[int]](deque)  # the places of the calls with each id
    for place, call_id in enumerate(call_ids):
        waiting[call_id].append(place)
    by_place: dict[int, _Turn] = {}
    by_id: dict[str, _Turn] = {}
    strays, late = deque[_Turn](), []
    for result in results:
        if result.call_id and (places := waiting.get(result.call_id)):
            by_place[places.popleft()] = by_id[result.call_id] = result
        elif result.call_id in by_id:
            by_id[result.call_id].texts += ["\n", *result.texts]
        elif name := earlier_names.get(result.call_id):
            result.texts.insert(0, f"[From an earlier call of {name[:256]}.]\n")
            late.append(result)
        else:
            strays.append(result)
    ordered = []
    for place, call_id in enumerate(call_ids):
        if not (by_place or strays):
            break
        if place in by_place:
            result = by_place.pop(place)
        else:
            result = strays.popleft() if strays else _Turn("tool", [_NO_RESULT])
        result.call_id = call_id
        ordered.append(result)
    return [*ordered, *strays, *late]
