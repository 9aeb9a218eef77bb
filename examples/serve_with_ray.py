"""Serves a language model by OpenAI's protocol from several replicas behind Ray Serve, until Ctrl-C.

Usage: serve_with_ray.py FOLDER REPLICAS PORT
"""

import contextlib
import os
import sys
import threading

import ray
from ray import serve
from starlette.applications import Starlette

import tercel
from tercel.llm.server import MAX_QUEUE, create_app

MAX_BATCH = 16
folder, replicas, port = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
folder = os.path.abspath(folder) if os.path.exists(folder) else folder
api_key = os.environ.get("TERCEL_API_KEY")


def replica() -> Starlette:
    return create_app(tercel.LanguageModel(folder, max_batch=MAX_BATCH), api_key)


ray.init(include_dashboard=False)
share = {"num_gpus": 1} if ray.cluster_resources().get("GPU") else {"num_cpus": 0}
deployment = serve.deployment(
    serve.ingress(replica)(),
    name="tercel",
    num_replicas=replicas,
    max_ongoing_requests=MAX_BATCH + MAX_QUEUE,
    ray_actor_options=share,
)
serve.start(http_options={"host": "127.0.0.1", "port": port})
serve.run(deployment.bind())
print(f"serving at http://127.0.0.1:{port}/v1", flush=True)
with contextlib.suppress(KeyboardInterrupt):
    threading.Event().wait()
serve.shutdown()
