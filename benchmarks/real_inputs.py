"""Text, photographs and speech that come with Python and its packages, to judge models by.

Each function gives samples, and then inputs for the test that are none of them.
"""

import re
import subprocess
import tempfile
from importlib.resources import files
from pydoc_data.topics import topics

import numpy as np

PARAGRAPH = (
    "The ferry leaves the harbour at seven in the morning, when the fishing boats are already on "
    "their way back. Most of its passengers work on the mainland, and they know each other well "
    "enough to sit in silence. In winter the crossing takes almost an hour, because the captain "
    "has to steer around the sandbanks that the storms have moved. Twice a year a survey ship "
    "measures the channel, and the charts are printed again. The islanders have asked for a "
    "bridge since the nineteen sixties, but few of them believe that it will ever be built."
)
_TOPICS = ["assignment", "calls", "exceptions", "execmodel", "import", "debugger", "identifiers"]
_TOPICS += ["formatstrings"]
_OTHER_TOPICS = ["objects", "try", "comparisons", "typesmapping"]
_DATA_SETS = ["twenty_newsgroups", "lfw", "california_housing", "olivetti_faces"]
_OTHER_DATA_SETS = ["kddcup99", "digits"]
_PHOTOGRAPHS = ["motorcycle_left.png", "camera.png", "grass.png", "hubble_deep_field.jpg"]
_OTHER_PHOTOGRAPHS = ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "coins.png"]


def tokenizer(repository):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))


def texts():
    """The prose of Python's reference and of scikit-learn's descriptions of data sets."""

    def prose(names, data_sets):
        descriptions = (files("sklearn") / f"datasets/descr/{name}.rst" for name in data_sets)
        pages = [*map(topics.get, names), *(each.read_text("utf-8") for each in descriptions)]
        paragraphs = (re.split(r"\n\s*\n", page) for page in pages)
        plain = ((p for p in page if re.match(r"[A-Z][^=*:]{60}", p)) for page in paragraphs)
        return [" ".join(" ".join(page).split()) for page in plain]

    return prose(_TOPICS, _DATA_SETS), prose(_OTHER_TOPICS, _OTHER_DATA_SETS)


def sentences():
    found = (re.findall(r"(?<=\. )[A-Z][^.]{30,200}\.", " ".join(each)) for each in texts())
    return [list(dict.fromkeys(each)) for each in found]


def photographs(side=224):
    """Of scikit-image and scikit-learn: `[3, side, side]` from -1 to 1, whole and in quarters."""
    from PIL import Image

    def views(path, count):
        image = Image.open(path).convert("RGB")
        x, y = (length // 3 for length in image.size)
        corners = [(left, top, left + 2 * x, top + 2 * y) for left in (0, x) for top in (0, y)]
        crops = (image.crop(box).resize((side, side)) for box in [None, *corners][:count])
        return [np.asarray(crop, "f4").transpose(2, 0, 1) / 127.5 - 1 for crop in crops]

    samples = [files("skimage") / "data" / name for name in _PHOTOGRAPHS]
    others = [files("skimage") / "data" / name for name in _OTHER_PHOTOGRAPHS]
    others += [files("sklearn") / f"datasets/images/{name}.jpg" for name in ("china", "flower")]
    return [x for path in samples for x in views(path, 2)], [x for p in others for x in views(p, 5)]


def speech(text):
    """Made up: espeak-ng reads the text, here as 16,000 floats a second."""
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    with tempfile.NamedTemporaryFile() as wave:
        command = ["espeak-ng", "-w", wave.name, "-v", "en-us", "-s", "150"]
        subprocess.run(command, input=text.encode(), check=True)
        rate, levels = wavfile.read(wave.name)
    return resample_poly(levels / 32768, 16_000, rate).astype("f4")
