"""It is written in Rust, on the crate ort."""

from common import SENTENCES, finish
from embed_anything import EmbeddingModel, WhichModel, embed_query

source = {"hf_model_id": "Xenova/all-MiniLM-L6-v2", "path_in_repo": "onnx/model.onnx"}
model = EmbeddingModel.from_pretrained_onnx(WhichModel.Bert, **source)
finish(lambda: [item.embedding for item in embed_query(SENTENCES, model)])
