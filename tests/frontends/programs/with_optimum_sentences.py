from common import MODELS, SENTENCES, finish, snapshot
from sentence_transformers import SentenceTransformer

if not (folder := MODELS / "sentences").exists():
    source = snapshot("sentence-transformers/all-MiniLM-L6-v2", "*.safetensors")
    SentenceTransformer(str(source), backend="onnx").save(str(folder))
model = SentenceTransformer(str(folder), backend="onnx")
finish(lambda: model.encode(SENTENCES))
