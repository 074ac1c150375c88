"""Prints the logits of an ONNX file for pictures, knowing only the file's own metadata.

python onnx_alone.py MODEL PICTURE...
"""

import json
import sys

sys.modules.update(torch=None, truestep=None)  # which makes importing them an error

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402
from PIL import Image  # noqa: E402


def pixels(path, steps):
    picture = Image.open(path)
    if "draft" in steps:
        picture.draft(None, (steps["draft"], steps["draft"]))
    picture = picture.convert(steps["colour"])
    if "resize" in steps:
        size = [side * steps["resize"] // min(picture.size) for side in picture.size]
        picture = picture.resize(size, Image.Resampling[steps["interpolation"].upper()])
        left, top = (round((side - steps["center_crop"]) / 2) for side in size)
        picture = picture.crop((left, top, left + steps["center_crop"], top + steps["center_crop"]))
    return np.asarray(picture, np.float32).transpose(2, 0, 1) / 255


session = onnxruntime.InferenceSession(sys.argv[1])
metadata = session.get_modelmeta().custom_metadata_map
batch = np.stack([pixels(path, json.loads(metadata["preprocessing"])) for path in sys.argv[2:]])
(logits,) = session.run(["logits"], {"pixels": batch})
print(json.dumps({"classes": json.loads(metadata["classes"]), "logits": logits.tolist()}))
