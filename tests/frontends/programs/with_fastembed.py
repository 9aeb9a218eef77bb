from common import SENTENCES, finish, snapshot
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

name = "Xenova/all-MiniLM-L6-v2"
TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
model = TextEmbedding(name, specific_model_path=str(snapshot(name, "onnx/model.onnx")))
finish(lambda: list(model.embed(SENTENCES)))
