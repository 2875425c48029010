"""Finds a request's stop strings in text that comes a token at a time."""

from bisect import bisect_left


class StopStrings:
    """Holds back the end of the text for as long as it could be the beginning of a stop string."""

    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self.found: str | None = None
        self._sorted_stops = sorted(stops)
        self._include_stop = include_stop
        self._max_length = max(map(len, stops), default=0)
        self._held = ""

    def push(self, text: str) -> str:
        """Returns the text that can be sent now."""
        text = self.release() + text
        if matches := [(start + len(stop), start) for stop in self._sorted_stops if (start := text.find(stop)) >= 0]:
            # The one that ends first wins, so that the result doesn't depend on how the text was cut into tokens.
            end, start = min(matches)
            self.found = text[start:end]
            return text[:end] if self._include_stop else text[:start]
        for start in range(max(0, len(text) - self._max_length + 1), len(text)):
            if self._is_prefix_of_a_stop(text[start:]):
                self._held = text[start:]
                return text[:start]
        return text

    def release(self) -> str:
        held, self._held = self._held, ""
        return held

    def _is_prefix_of_a_stop(self, text: str) -> bool:
        index = bisect_left(self._sorted_stops, text)
        return index < len(self._sorted_stops) and self._sorted_stops[index].startswith(text)
