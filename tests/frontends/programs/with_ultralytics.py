import os

os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": os.getcwd()}
import numpy as np
import torch
from common import MODELS, finish
from ultralytics import ASSETS, YOLO


def exported(name):
    """Seeded, with the batch norms' statistics of noise, so that the boxes depend on the image."""
    if not (path := MODELS / f"{name}.onnx").exists():
        torch.manual_seed(0)
        model = YOLO(f"{name}.yaml")
        for norm in model.model.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum, norm.bias.data = 1, torch.rand_like(norm.bias) + 0.5
        with torch.no_grad():
            model.model.train()(torch.rand(2, 3, 160, 160))
        os.replace(model.export(format="onnx", imgsz=320, simplify=False), path)
    return path


models = [YOLO(exported("yolo11n"), task="detect"), YOLO(exported("yolo26n-seg"), task="segment")]


def boxes():
    found = [model(ASSETS / "bus.jpg", imgsz=320, conf=1e-6, max_det=5, verbose=False)[0] for model in models]
    return [np.sort(result.boxes.data.numpy(), 0) for result in found]


finish(boxes, 1e-3)
