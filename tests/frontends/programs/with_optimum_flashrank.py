"""Its models are dynamically quantised cross-encoders, so the real package's quantiser makes one here."""

import shutil

from common import MODELS, SENTENCES, finish, snapshot
from flashrank import Ranker, RerankRequest

if not (folder := MODELS / "ms-marco-MiniLM-L-12-v2").exists():
    from onnxruntime.quantization import quantize_dynamic
    from optimum.exporters.onnx import main_export

    main_export(str(snapshot("cross-encoder/ms-marco-MiniLM-L6-v2", "*.safetensors")), "export", "text-classification")
    quantize_dynamic("export/model.onnx", "export/flashrank-MiniLM-L-12-v2_Q.onnx")
    shutil.move("export", folder)
ranker = Ranker(folder.name, str(MODELS))
request = RerankRequest("Which bird hunts?", [{"id": number, "text": text} for number, text in enumerate(SENTENCES)])
finish(lambda: [[passage["score"] for passage in ranker.rerank(request)]], 5e-2)
