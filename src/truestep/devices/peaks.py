"""The peak arithmetic rates of well-known GPUs, against which utilisation (MFU) is measured."""

import re

_TFLOPS = {
    "GB[23]00": 2500,
    "B[23]00": 2250,
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "H100|G?H200": 989,
    "A100|A800": 312,
    "RTX A6000": 155,
    "A40": 150,
    "A10": 125,
    "L40S": 362,
    "L4": 121,
    "V100-SXM2": 125,
    "V100-PCIE": 112,
    "T4": 65,
    "RTX 4090$": 165,
    "RTX 3090$": 71,
    "MI355X": 2500,
    "MI350X": 2300,
    "MI300X|MI325X": 1307,
}
"""The makers' rates for dense half-precision products that are summed in fp32, by a pattern for
words of the device's name. The first pattern that matches counts."""


def known_tflops(name: str) -> float | None:
    """Return the peak TFLOP/s of the device with this name, or None if the rate is unknown."""
    if "MIG" in name:  # It is a slice of a GPU.
        return None
    matches = (rate for words, rate in _TFLOPS.items() if re.search(rf"\b(?:{words})\b", name))
    return next(matches, None)
