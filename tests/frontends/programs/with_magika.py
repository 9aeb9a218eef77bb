import json
import os
from pathlib import Path

from common import finish
from magika import Magika

magika = Magika()
files = [Path(os.__file__).read_bytes(), json.dumps(dict.fromkeys(dir(os))).encode(), b"# Title\n\nSome *words*.\n" * 9]
finish(lambda: [(result.score, len(result.output.label)) for result in map(magika.identify_bytes, files)])
