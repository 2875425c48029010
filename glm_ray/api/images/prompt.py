"""Tokenises a rendered conversation, with a run of placeholder tokens at each image's mark."""

import math
from typing import NamedTuple

from yarl import URL

from glm_ray.api.images.attachments import Attachment, marks_in, texts_around_marks
from glm_ray.api.images.cache import Flaw
from glm_ray.api.images.files import Entry, ImageFile, RequestImages
from glm_ray.api.images.sizing import Grid
from glm_ray.api.limits import IMAGES_DROPPED_AT_ONCE, MAX_IMAGES
from glm_ray.api.served_model import ServedModel
from glm_ray.api.tokenization.tokenizer import TooManyTokensError
from glm_ray.errors import RequestError
from glm_ray.ipc.images import PromptImage

_TOO_OLD = Flaw(f"only the latest images are shown, at most {MAX_IMAGES:,}")


class UnseenImagesError(Exception):
    """The request has to be prepared again, once its new images have been through `ImageIntake`."""

    def __init__(self, shown: list[int], room_tokens: int) -> None:
        super().__init__()
        self.shown = shown  # for each run of placeholders, its attachment's index
        self.room_tokens = room_tokens  # what the text leaves for all of those


class EncodedPrompt(NamedTuple):
    token_ids: list[int]
    images: list[PromptImage]


class PromptEncoder:
    """The placeholders are put in by position, so no text and no token id can pass for an image."""

    def __init__(
        self, model: ServedModel, images: RequestImages, attachments: list[Attachment], salt: bytes, field: str
    ) -> None:
        self._model, self._images, self._attachments, self._field = model, images, attachments, field
        images.salt = salt

    def encode(self, text: str, add_special_tokens: bool, max_tokens: int, counted_tokens: int) -> EncodedPrompt:
        """Raises TooManyTokensError past `max_tokens`. Its count is exact for a text of up to `counted_tokens`."""
        images, marks = self._images, marks_in(text)
        entries = self._read_entries(set(marks))
        texts, shown = self._texts_around_images(texts_around_marks(text), marks, entries)
        text_ids, gaps = self._model.tokenizer.encode_parts(texts, add_special_tokens, counted_tokens, images.salt)

        min_tokens = len(text_ids) + sum(images.min_tokens(entries[index]) for index in shown)
        if min_tokens > max_tokens:
            raise TooManyTokensError(min_tokens)
        files = [entry for index in shown if isinstance(entry := entries[index], ImageFile) and entry.verdict]
        if len(files) < len(shown):
            raise UnseenImagesError(shown, max_tokens - len(text_ids))
        return self._with_placeholders(text_ids, gaps, files)

    def _read_entries(self, marked: set[int]) -> dict[int, Entry]:
        """Refuses the request for what is wrong in the turn that is to be answered."""
        past = [index for index in sorted(marked) if self._attachments[index].place == "past"]
        if (num_new := len(marked) - len(past)) > MAX_IMAGES:
            message = f"In {self._field}, the last turn has {num_new} images, and the most is {MAX_IMAGES}."
            raise RequestError(message, param=self._field)
        num_batches = math.ceil(max(0, len(marked) - MAX_IMAGES) / IMAGES_DROPPED_AT_ONCE)
        entries: dict[int, Entry] = dict.fromkeys(past[: num_batches * IMAGES_DROPPED_AT_ONCE], _TOO_OLD)
        for index, attachment in enumerate(self._attachments):
            if index in marked and index not in entries:
                entry = entries[index] = self._images.read(index, attachment.source)
                if (flaw := _flaw_of(entry)) and _is_refused(attachment, flaw):
                    raise self._refusal(index, flaw.reason)
            elif attachment.place != "past":
                raise self._refusal(index, "the chat template leaves it out of the prompt")
        return entries

    def _texts_around_images(
        self, around_marks: list[str], marks: list[int], entries: dict[int, Entry]
    ) -> tuple[list[str], list[int]]:
        """Also gives the index of each image between them. One that can't be shown becomes a line of text."""
        assert self._model.template and self._model.template.image_frame
        frame = self._model.template.image_frame
        texts, shown = [[around_marks[0]]], []
        for index, text_after in zip(marks, around_marks[1:], strict=True):
            if flaw := _flaw_of(entries[index]):
                texts[-1] += [f"[An image was here, which you can't perceive: {flaw.reason}.]\n", text_after]
            else:
                texts[-1].append(frame.before)
                texts.append([frame.after, text_after])
                shown.append(index)
        return ["".join(parts) for parts in texts], shown

    def _with_placeholders(self, text_ids: list[int], gaps: list[int], files: list[ImageFile]) -> EncodedPrompt:
        assert self._model.vision
        token_ids: list[int] = []
        images, text_start = [], 0
        for gap, file in zip(gaps, files, strict=True):
            grid = file.verdict
            assert isinstance(grid, Grid)
            token_ids += text_ids[text_start:gap]
            images.append(PromptImage(len(token_ids), grid.rows, grid.columns, file.key.digest))
            token_ids += [self._model.vision.image_token_id] * grid.num_tokens
            text_start = gap
        return EncodedPrompt(token_ids + text_ids[text_start:], images)

    def _refusal(self, index: int, reason: str) -> RequestError:
        message = f"In {self._field}, image {index + 1} of {len(self._attachments)} can't be used: {reason}."
        return RequestError(message, param=self._field, code="invalid_image")


def _flaw_of(entry: Entry) -> Flaw | None:
    if isinstance(entry, URL):
        return None
    found = entry.verdict if isinstance(entry, ImageFile) else entry
    return found if isinstance(found, Flaw) else None


def _is_refused(attachment: Attachment, flaw: Flaw) -> bool:
    """A tool may well return a link that only its own user can open. The model is told so, and can go on."""
    return attachment.place == "question" or (attachment.place == "result" and not flaw.is_out_of_reach)
