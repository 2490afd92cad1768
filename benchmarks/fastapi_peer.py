"""The plain FastAPI server that `bertline serve` is compared with. It runs the encoder, and has no head.

python -m benchmarks.fastapi_peer MODEL.onnx TOKENIZER.json
"""

import socket
import sys
from pathlib import Path

import fastapi
import pydantic
import uvicorn

from benchmarks.tables.runtimes import onnx_runtime


class Body(pydantic.BaseModel):
    instances: list[str]


def main() -> None:
    run, app = onnx_runtime(Path(sys.argv[1]), Path(sys.argv[2])), fastapi.FastAPI()

    @app.post("/peer:predict")
    def predict(body: Body) -> dict[str, list[dict[str, float]]]:
        [[hidden]] = run([(text,) for text in body.instances])
        return {"predictions": [{"score": float(vectors[0, 0])} for vectors in hidden]}

    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/peer", file=sys.stderr, flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


if __name__ == "__main__":
    main()
