"""Builds the messages that a template takes, from the items of any protocol.

A client resends its history with every turn, so one refusal of a past item would end the conversation. Only the turn
that is to be answered can be refused for what it holds.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from glm_ray.api.chat.arguments import ArgumentsReader
from glm_ray.api.images.attachments import Attachment, Place, has_marks, marks_in
from glm_ray.api.json_text import Json
from glm_ray.api.limits import MAX_MESSAGES, MAX_PARALLEL_CALLS
from glm_ray.errors import RequestError

_NO_RESULT = "[This call has no result.]"


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str = ""  # of the call that a tool's result answers
    extras: Json = field(default_factory=dict)  # the message's other fields, which the template may use
    num_hosted_results: int = 0  # that answer its calls

    def message(self) -> Json:
        message = self.extras | {"role": self.role, "content": "".join(self.texts)}
        if self.role == "tool":
            message["tool_call_id"] = self.call_id
        if self.reasoning:
            message["reasoning_content"] = "".join(self.reasoning)
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class History:
    def __init__(self, request_field: str, why_no_images: str | None) -> None:
        self.attachments: list[Attachment] | None = None if why_no_images else []  # None if images are only named
        self._request_field = request_field
        self._why_no_images = why_no_images
        self._turns: list[_Turn] = []
        self._arguments_reader = ArgumentsReader()
        self._unreadable_type: str | None = None  # of a part, such as a video, in the turn that is to be answered
        self._last_texts: list[str] = []  # of that turn, even if its answer has been begun
        self._last_place: Place = "question"
        self._is_after_results = False
        self._open_answer: _Turn | None = None  # the last, while nothing but hosted tools' results has come after it

    def add_system(self, text: str, extras: Json | None = None) -> None:
        """It stays where it is: moving it to the front would change the cached prefix."""
        self._append(_Turn("system", [text], extras=extras or {}))

    def add_user(self, text: str, unreadable_type: str | None = None, extras: Json | None = None) -> None:
        """Agents pass on a tool's images in user messages just after its result. Those are no reason to refuse."""
        self._unreadable_type = None if self._is_after_results else unreadable_type
        if unreadable_type is None and not has_marks(text):
            self._is_after_results = False
        self._add_to_last_turn(text, "result" if self._is_after_results else "question")
        self._append(_Turn("user", [text], extras=extras or {}))

    def add_result(self, call_id: str, text: str, extras: Json | None = None) -> None:
        self._unreadable_type = None
        self._add_to_last_turn(text, "result")
        self._is_after_results = True
        self._append(_Turn("tool", [text], call_id=call_id, extras=extras or {}))

    def add_hosted_result(self, call_id: str, text: str) -> None:
        """Another server ran this tool in the middle of an answer, so that answer stays open."""
        answer = self._open_answer
        self.add_result(call_id, text)
        self._last_texts.pop()
        if answer:
            answer.num_hosted_results += 1
            self._open_answer = answer

    def begin_assistant(self, extras: Json | None = None) -> None:
        """A template prints reasoning, then text, then calls. Whatever comes in another order begins a new message."""
        self._unreadable_type = None
        self._is_after_results = False
        self._append(_Turn("assistant", extras=extras or {}))

    def add_reasoning(self, text: str) -> None:
        turn = self._assistant_turn()
        if text.strip() and (turn.texts or turn.calls):
            self.begin_assistant()
        self._turns[-1].reasoning.append(text)

    def add_assistant_text(self, text: str, is_new_message: bool = False) -> None:
        turn = self._assistant_turn()
        if text.strip() and (turn.calls or (is_new_message and turn.texts)):
            self.begin_assistant()
        if text:
            self._turns[-1].texts.append(text)

    def add_call(self, call_id: str, name: str, arguments: Any) -> None:
        """It joins any calls that still wait for the client, since their results will come together."""
        turn = self._open_answer
        if turn is None or len(turn.calls) <= turn.num_hosted_results:
            turn = self._assistant_turn()
        function = {"name": name, "arguments": self._arguments_reader.read(arguments)}
        turn.calls.append({"id": call_id, "type": "function", "function": function})

    def messages(self) -> list[Json]:
        if self._unreadable_type:
            takes = f"text only ({self._why_no_images})" if self._why_no_images else "only text and still images"
            raise self._refusal(
                f"the last user turn holds {self._unreadable_type[:64]!r}, but this server takes {takes}: send its "
                "text, a file in UTF-8, or a description"
            )
        if self.attachments:
            for index in marks_in("".join(self._last_texts)):
                if not self.attachments[index].is_guess:
                    self.attachments[index].place = self._last_place
        turns = _with_results_in_call_order(self._turns)
        if not turns:
            raise self._refusal("there is nothing to answer")
        self._check_limits(turns)
        return [turn.message() for turn in turns]

    def _check_limits(self, turns: list[_Turn]) -> None:
        calls_per_turn = [len(turn.calls) for turn in turns]
        results_in_a_row = [len(list(run)) for role, run in groupby(turn.role for turn in turns) if role == "tool"]
        count = max(calls_per_turn + results_in_a_row)
        if count > MAX_PARALLEL_CALLS:
            raise self._refusal(f"one turn has {count} calls or results, and the most is {MAX_PARALLEL_CALLS}")
        count = max(sum(calls_per_turn), len(turns))
        if count > MAX_MESSAGES:
            raise self._refusal(f"there are {count} calls, or messages and results, and the most is {MAX_MESSAGES}")

    def _add_to_last_turn(self, text: str, place: Place) -> None:
        """Results that come together are one turn, with any images that are passed on after them."""
        if not self._is_after_results:
            self._last_texts = []
        self._last_texts.append(text)
        self._last_place = place

    def _append(self, turn: _Turn) -> None:
        self._turns.append(turn)
        self._open_answer = turn if turn.role == "assistant" else None

    def _assistant_turn(self) -> _Turn:
        if not self._turns or self._turns[-1].role != "assistant":
            self.begin_assistant()
        return self._turns[-1]

    def _refusal(self, cause: str) -> RequestError:
        return RequestError(f"In {self._request_field}, {cause}.", param=self._request_field)


def _with_results_in_call_order(turns: list[_Turn]) -> list[_Turn]:
    """Templates print no ids, so the model pairs results with calls by position. Clients send them as they finish."""
    ordered: list[_Turn] = []
    latest_calls: list[Json] = []
    earlier_tool_names: dict[str, str] = {}  # by the id of a call from before the latest
    for is_assistant, group in groupby(turns, lambda turn: turn.role == "assistant"):
        run = list(group)
        if is_assistant:
            earlier_tool_names |= {call["id"]: call["function"]["name"] for call in latest_calls if call["id"]}
            latest_calls = [call for turn in run for call in turn.calls]
        elif results := [turn for turn in run if turn.role == "tool"]:
            # All results move up to where the first one is.
            first_result = next(index for index, turn in enumerate(run) if turn.role == "tool")
            results = _order_results(results, [call["id"] for call in latest_calls], earlier_tool_names)
            run[first_result:] = results + [turn for turn in run[first_result:] if turn.role != "tool"]
        ordered += run
    return ordered


def _order_results(results: list[_Turn], call_ids: list[str], earlier_tool_names: dict[str, str]) -> list[_Turn]:
    """A result for each call, up to the last call that has one, and then those that answer none of these calls.

    Where an id is repeated, missing or unknown, the order in which the results came decides.
    """
    unanswered_positions = defaultdict[str, deque[int]](deque)  # of the calls with each id
    for position, call_id in enumerate(call_ids):
        unanswered_positions[call_id].append(position)

    by_position: dict[int, _Turn] = {}
    by_call_id: dict[str, _Turn] = {}
    unmatched: deque[_Turn] = deque()
    late: list[_Turn] = []
    for result in results:
        if result.call_id and (positions := unanswered_positions.get(result.call_id)):
            by_position[positions.popleft()] = by_call_id[result.call_id] = result
        elif result.call_id in by_call_id:  # a second result for one call
            by_call_id[result.call_id].texts += ["\n", *result.texts]
        elif name := earlier_tool_names.get(result.call_id):
            result.texts.insert(0, f"[From an earlier call of {name[:256]}.]\n")
            late.append(result)
        else:
            unmatched.append(result)

    ordered = []
    for position, call_id in enumerate(call_ids):
        if position in by_position:
            result = by_position.pop(position)
        elif unmatched:
            result = unmatched.popleft()
        elif by_position:  # A later call has a result, which would otherwise be read as this one's.
            result = _Turn("tool", [_NO_RESULT])
        else:
            break
        result.call_id = call_id
        ordered.append(result)
    return [*ordered, *unmatched, *late]
