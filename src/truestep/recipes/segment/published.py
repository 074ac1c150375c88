"""The classes of Cityscapes, VOC and CamVid, whose downloads include no class list."""

from collections.abc import Collection

from torchvision.datasets import Cityscapes

from truestep.recipes.segment.classes import Classes, ClassList
from truestep.recipes.segment.masks import IGNORED
from truestep.recipes.segment.source import FoundFiles

CITYSCAPES_CLASSES = [label for label in Cityscapes.classes if not label.ignore_in_eval]
_VOC = """
    background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse
    motorbike person pottedplant sheep sofa train tvmonitor
""".split()  # noqa: SIM905
_CAMVID = """
    sky building pole road pavement tree sign fence car pedestrian bicyclist
""".split()  # noqa: SIM905


def published_classes(
    found: FoundFiles, stored: Collection[int], listed: ClassList | None
) -> Classes | None:
    """Return the classes of Cityscapes, VOC or CamVid if `found` is that data set, else None.

    Data may only borrow a published folder layout, so the mask values `stored` and the user's class
    list `listed` are also checked for VOC and CamVid.
    """
    largest = max(set(stored) - {IGNORED}, default=0)
    match found.published_as:
        case "Cityscapes":
            names, ids = zip(*((c.name, c.id) for c in CITYSCAPES_CLASSES), strict=True)
            others = [label.id for label in Cityscapes.classes if label.ignore_in_eval]
            return Classes.of(names, ids, "Cityscapes").ignoring(others)
        case "VOC" if not listed and largest < len(_VOC):
            is_voc = found.root.name.upper().startswith("VOC20") or largest == len(_VOC) - 1
            return Classes.of(_VOC, None, "VOC") if is_voc else None
        case "SegNet" if largest == len(_CAMVID):
            if not listed or (len(listed.names) == len(_CAMVID) and not listed.values):
                class_names = listed.names if listed else _CAMVID
                return Classes.of(class_names, None, "SegNet's CamVid").ignoring([len(_CAMVID)])
    return None
