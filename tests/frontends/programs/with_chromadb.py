from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2
from common import MODELS, SENTENCES, finish, snapshot

# With all of its files in place it downloads nothing.
source = snapshot("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
(folder := MODELS / "chroma/onnx").mkdir(parents=True, exist_ok=True)
for path in *source.glob("*.*"), source / "onnx/model.onnx":
    if not (folder / path.name).exists():
        (folder / path.name).symlink_to(path)
ONNXMiniLM_L6_V2.DOWNLOAD_PATH = folder.parent
embed = ONNXMiniLM_L6_V2()
finish(lambda: embed(SENTENCES[:2]))
