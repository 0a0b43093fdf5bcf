"""What a picture shows that its 28 x 28 sample hides: that it is not one character."""

from dataclasses import replace

from PIL.Image import Image

from gpunet.pictures.detection import tall
from gpunet.pictures.finding import find, shipped_reader
from gpunet.pictures.naming import Classifier
from gpunet.pictures.page import Page
from gpunet.pictures.predicting import Answer
from gpunet.pictures.spelling import spell_line
from gpunet.preprocessing.cleanup import Sight
from gpunet.preprocessing.components import join
from gpunet.reader import SURE

BLANK, SEVERAL, SCRIBBLE = "blank", "several characters", "scribble"
_PIXELS = 250_000  # enough to find a character that spans a fortieth of the picture


def checked(answer: Answer, picture: Image, sight: Sight, classifier: Classifier) -> Answer:
    """The answer for a cleaned-up picture, after a look at the whole of it.

    If it is not one character, the answer has a `reason` that says so.
    """
    if not classifier.knows_digits:
        return replace(answer, reason=_objection(sight, classifier))
    parts = [*(sight.components or ()), *sight.others]
    if len(parts) == 1 and parts[0].length > 6 * parts[0].size:  # more than a digit and its box
        return replace(answer, reason=SCRIBBLE)
    page = Page(picture, _PIXELS)
    found = [each for line in find(page, shipped_reader()) for each in tall(line)]
    most_ink = max((page.ink(each.box) for each in found), default=0)
    found = [c for c in found if c.confidence > 0.5 or page.ink(c.box) > 0.7 * most_ink]
    if not found or not (parts or any(each.guess.isdigit() for each in found)):
        return replace(answer, reason=SCRIBBLE if _drawn(sight, page) else BLANK)
    if len(found) > 1:
        sure = any(each.guess.isdigit() and each.confidence > SURE for each in found)
        return replace(answer, reason=SCRIBBLE if len(parts) == 1 and not sure else SEVERAL)
    (named,) = classifier.name(page, found, [sight.sample])
    return replace(
        answer,
        label=(classifier.model.classes or ())[named.position],
        confidence=named.confidence,
        reason=None if found[0].guess.isdigit() else SCRIBBLE,
        seen=named.sample,
    )


def _drawn(sight: Sight, page: Page) -> bool:
    """Whether there are plain strokes, other than a rule or a dot, in the middle of the picture."""
    if not sight.components:
        return False
    whole, (rows, columns) = join(sight.components), page.darkness.shape
    middle = page.darkness[rows // 3 : rows - rows // 3, columns // 3 : columns - columns // 3]
    return bool(middle.max() > 0.4 and min(whole.height, whole.width) > 0.3 * min(rows, columns))


def _objection(sight: Sight, classifier: Classifier) -> str | None:
    """For classes that the line network does not know."""
    if not sight.components:
        return BLANK
    if not all(len(name) == 1 and name.isascii() for name in classifier.names):
        return None  # a drawing or a word may have any number of parts
    whole = join(sight.components)
    if any(other.height > 0.5 * whole.height and not other.at_edge for other in sight.others):
        return SEVERAL
    if whole.width > whole.height:
        heights = [each.box[3] - each.box[1] for each in spell_line(sight.components, classifier)]
        if sum(height > 0.55 * whole.height for height in heights) > 1:
            return SEVERAL
    return SCRIBBLE if whole.length > 7 * whole.size else None
