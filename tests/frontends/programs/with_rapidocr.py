import cv2
import numpy as np
from common import finish
from rapidocr import RapidOCR

LINES = ["A falcon hunts at noon", "Invoice 2291", "Total: 48.20 EUR"]
page = np.full((240, 640, 3), 255, np.uint8)
for row, line in enumerate(LINES):
    cv2.putText(page, line, (20, 60 + 70 * row), cv2.FONT_HERSHEY_SIMPLEX, 1.2, (0, 0, 0), 2)
reader = RapidOCR()


def read():
    result = reader(page)
    assert [text.replace(" ", "") for text in result.txts] == [line.replace(" ", "") for line in LINES]
    return [result.boxes / 640, result.scores]


finish(read)
