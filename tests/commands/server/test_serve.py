"""`bertline serve` and `predict`, on a model that has early exits and runs in int8.

The expected requests and responses follow TF Serving's REST guide, and its `http_rest_api_handler.cc` and
`json_tensor.cc`.
"""

import base64
import functools
import json
import shutil
import socket
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import copy as copy_of

import httpx
import numpy as np
import pytest
import tensorflow as tf

from evaluation import onnx_match
from models.inference import predictor
from models.inference.explanation import explain
from models.inference.model import load_once
from registry.serving_folder import ServingFolder
from registry.versions import read_manifest
from tests import FIXTURES
from tests.cli import Started, bertline, run, set_environment
from tests.commands.server.running import serving, wait_for
from tests.toys import messages, write_csv

TEXTS = ["my refund and the invoice", "the parcel is late", "", "zebra [SEP] é😀", "crash refund parcel why"]


@pytest.fixture(scope="module")
def out(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("served")
    data = write_csv(folder / "data.csv", messages(5000))
    run("--data", data, "--encoder", encoder, "--freeze-encoder", "--out", folder / "tickets")
    return folder / "tickets"


@pytest.fixture(scope="module")
def server(out):
    with serving(out) as client:
        yield client


@pytest.fixture
def copy(out, tmp_path):
    shutil.copytree(out / "serving", tmp_path / "tickets" / "serving")
    return ServingFolder(tmp_path / "tickets")


def allow_no_change():
    onnx_match._MAX_MEAN_CHANGE = -1


def push_again(folder, **changes):
    live = folder.live()
    return folder.push(folder.folder(1), folder.manifest(1).model_copy(update=changes), over=live)


def test_the_version_has_exits_and_an_int8_model_that_agrees_with_it(out, server):
    manifest, version = read_manifest(out / "serving" / "1"), str(out / "serving" / "1")
    assert manifest.training.early_exit.mean_layers < 1 and manifest.onnx.precision == "int8"
    assert "version 1 (ONNX Runtime, int8) at http://127.0.0.1:" in server.process.stderr
    expected, outputs = (
        predictor.predict(version, {"text": TEXTS}),
        server.predict(inputs=TEXTS).json()["outputs"],
    )
    assert outputs.keys() == expected.keys() and outputs["labels"] == expected["labels"].tolist()
    np.testing.assert_allclose(outputs["probabilities"], expected["probabilities"], atol=0.05)
    all_layers = predictor.predict(version, {"text": TEXTS}, "all_layers")
    assert list(all_layers["label"][:2]) == outputs["label"][:2] == ["billing", "delivery"]
    assert not np.allclose(all_layers["probabilities"], expected["probabilities"], atol=1e-6)
    [report] = out.glob("runs/*/report.html")
    assert "after the embeddings" in report.read_text()


def test_predict_gives_the_same_answers_without_importing_tensorflow(out, server, tmp_path):
    result = bertline("predict", out, *TEXTS)
    served = server.predict(inputs=TEXTS).json()["outputs"]
    assert [json.loads(line)["score"] for line in result.stdout.splitlines()] == pytest.approx(
        served["score"], abs=1e-5
    )
    script = "import sys; from models.inference.model import load_once; load_once(sys.argv[1], 'auto'); "
    script += "import commands.predict, commands.server.command; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, out / "serving" / "1"], check=True)
    data = write_csv(tmp_path / "texts.csv", [(text,) for text in TEXTS if text], ["text"])
    bertline("predict", out, "--input", data, "--output", tmp_path / "scored.jsonl")
    assert json.loads((tmp_path / "scored.jsonl").read_text().splitlines()[-1])[
        "predicted_score"
    ] == pytest.approx(served["score"][-1], abs=1e-5)


def test_explain_supports_the_class_that_is_shown(out):
    model = load_once(str(out / "serving" / "1"), "auto")
    text = {"text": "refund invoice parcel"}
    assert explain(model, text)[0]["text"] != "parcel"
    as_delivery = copy_of(model)
    as_delivery.predict = lambda _: model.predict({"text": ["parcel"]})
    assert explain(as_delivery, text)[0]["text"] == "parcel"


def test_a_live_int8_model_that_no_longer_matches_is_pushed_again(out, copy, encoder):
    options = ["--data", out.parent / "data.csv", "--encoder", encoder, "--freeze-encoder", "--out", copy.out]
    assert Started("run", *options, prepare=allow_no_change).wait().returncode == 0
    assert copy.manifest(2).model_id == copy.manifest(1).model_id
    assert copy.manifest(2).onnx.precision == "float32"


def test_an_export_has_all_layers_and_no_exits(out, tmp_path):
    finished = Started("export", out, "--format", "huggingface", "--output", tmp_path / "hf", "--json").wait()
    assert json.loads(finished.stdout)["largest_difference"] < 1e-4


@pytest.mark.parametrize(
    "body",
    [
        {"instances": TEXTS[:2]},
        {"instances": [{"text": text} for text in TEXTS[:2]], "signature_name": "serving_default"},
        {
            "instances": [{"b64": base64.b64encode(TEXTS[0].encode()).decode()}, TEXTS[1]],
            "signature_name": "",
        },
    ],
)
def test_row_format(server, body):
    [first, second] = server.predict(**body).json()["predictions"]
    assert (first["label"], second["label"]) == ("billing", "delivery")
    assert first["labels"] == ["billing", "bug", "delivery"] and first["score"] == max(first["probabilities"])


@pytest.mark.parametrize("inputs", [TEXTS[:2], {"text": TEXTS[:2]}])
def test_column_format(server, inputs):
    response = server.post(f"{server.url}/versions/1:predict", json={"inputs": inputs})
    assert response.headers["content-type"] == "application/json"
    assert response.json()["outputs"]["label"] == ["billing", "delivery"]


def test_other_signatures_and_a_single_output_without_its_name(out, server):
    expected = predictor.predict(str(out / "serving" / "1"), {"text": TEXTS}, "embed")["embedding"]
    for key, answer in (("instances", "predictions"), ("inputs", "outputs")):
        response = server.predict(signature_name="embed", **{key: TEXTS})
        np.testing.assert_allclose(response.json()[answer], expected, atol=1e-5)
    example = tf.train.Example(features={"feature": {"text": {"bytes_list": {"value": [b"my refund"]}}}})
    for content, status in ((example.SerializeToString(), 200), (b"\xff", 400)):
        instances = [{"b64": base64.b64encode(content).decode()}]
        assert server.predict(signature_name="serving_examples", instances=instances).status_code == status


def test_status_and_metadata(server):
    available = {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    for path in ("", "/versions/1"):
        assert server.get(server.url + path).json() == {"model_version_status": [available]}
        metadata = server.get(f"{server.url}{path}/metadata").json()
        assert metadata["model_spec"] == {"name": "tickets", "signature_name": "", "version": "1"}
    assert metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"]["text"] == {
        "dtype": "DT_STRING",
        "tensor_shape": {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False},
        "name": "serving_default_text:0",
    }
    assert server.get("/health").json() == {"status": "ok"}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("tickets:predict", "", 400, "JSON Parse error"),
        ("tickets:predict", "[" * 5000, 400, "JSON Parse error"),
        ("tickets:predict", '{"instances": ["\\ud800"]}', 400, "JSON Parse error"),
        ("tickets:predict", '{"texts": ["a"]}', 400, "Missing 'inputs' or 'instances' key"),
        ("tickets:predict", '{"instances": ["a"], "inputs": ["a"]}', 400, "only one of"),
        ("tickets:predict", '{"instances": []}', 400, "at least one"),
        ("tickets:predict", '{"instances": [1]}', 400, "must be a string"),
        ("tickets:predict", '{"instances": [["a"]]}', 400, "must be a string"),
        ("tickets:predict", '{"instances": [{"b64": "?"}]}', 400, "must be a string"),
        ("tickets:predict", '{"instances": [{"text": "a"}, {"body": "a"}]}', 400, "Element 1"),
        ("tickets:predict", '{"inputs": {"body": ["a"]}}', 400, "the keys 'text'"),
        ("tickets:predict", '{"inputs": "a"}', 400, "must be a list"),
        ("tickets:predict", '{"inputs": ["a"], "signature_name": "x"}', 400, 'name: "x" not found'),
        ("tickets:predict", json.dumps({"inputs": ["a"] * 2049}), 413, "the limit is 2,048"),
        ("tickets:predict", json.dumps({"inputs": ["a" * 2**19, *"a" * 8]}), 413, "the limit is 8"),
        ("tickets:predict", json.dumps({"inputs": ["a" * 2**20]}), 413, "--max-bytes"),
        ("tickets:classify", "{}", 400, "Malformed request: POST /v1/models/tickets:classify"),
        ("other:predict", "{}", 404, "Servable not found for request: Latest(other)"),
        ("tickets/versions/7:predict", "{}", 404, "Servable not found for request: Specific(tickets, 7)"),
        ("tickets:predict", None, 400, "Malformed request: GET"),
        ("other", None, 404, "Could not find any versions of model other"),
        ("tickets/versions/7", None, 404, "Could not find version 7 of model tickets"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors(server, path, body, status, message):
    response = server.request("GET" if body is None else "POST", f"/v1/models/{path}", content=body)
    assert response.status_code == status and message in response.json()["error"]


def test_a_body_of_unstated_length_is_limited_too(server):
    assert server.post(f"{server.url}:predict", content=iter([b" " * 2**19] * 3)).status_code == 413


def test_only_requests_for_loopback_are_answered_without_a_token(server):
    hosts = ("localhost:1", "[::1]:1", "example.com")
    assert [server.get(server.url, headers={"Host": host}).status_code for host in hosts] == [200, 200, 403]


def test_a_token_and_the_private_log(out, tmp_path):
    with_token = functools.partial(set_environment, {"BERTLINE_TOKEN": "secret"})
    with serving(out, "--log", tmp_path / "log", "--name", "my model", prepare=with_token) as server:
        assert server.get("/health").status_code == 200
        for path in (server.url, "/metrics"):
            assert server.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert server.predict(instances=["not logged"]).headers["www-authenticate"] == "Bearer"
        server.headers["Authorization"] = "Bearer secret"
        server.predict(instances=['refund\n"', "parcel"]).raise_for_status()
        assert (server.metric("texts_total"), server.metric('requests_total{status="401"}')) == (2, 1)
        [file] = (tmp_path / "log").iterdir()
        assert [stat.S_IMODE(path.stat().st_mode) for path in (file.parent, file)] == [0o700, 0o600]
        first, _ = map(json.loads, file.read_text().splitlines())
        assert (first["text"], first["version"], first["prediction"]["label"]) == ('refund\n"', 1, "billing")
        file.unlink()
        file.mkdir()
        assert (
            server.predict(instances=["refund"]).status_code == 200
            and server.metric("log_failures_total") == 1
        )


def test_no_answer_is_lost_or_mixed_up_through_a_push_and_a_rollback(copy):
    rows, stop = messages(60, seed=5), threading.Event()
    with serving(copy.out) as server, ThreadPoolExecutor(6) as pool:
        expected = server.predict(inputs=[text for text, _ in rows]).json()["outputs"]["score"]

        def keep_asking(client):
            versions = []
            while not stop.is_set():
                chosen = range(client, len(rows), 6 + len(versions) % 20)
                response = server.predict(inputs=[rows[row][0] for row in chosen])
                assert response.json()["outputs"]["score"] == pytest.approx(
                    [expected[row] for row in chosen], abs=1e-5
                )
                versions.append(int(response.headers["bertline-version"]))
            return versions

        clients = [pool.submit(keep_asking, client) for client in range(6)]
        try:
            push_again(copy, model_id="second")
            wait_for(lambda: server.metric("model_version") == 2)
            copy.roll_back(None)
            wait_for(lambda: server.metric("model_version") == 3)
        finally:
            stop.set()
        assert all(client.result() == sorted(client.result()) and 2 in client.result() for client in clients)
        states = [status["state"] for status in server.get(server.url).json()["model_version_status"]]
        assert states == ["AVAILABLE", "END", "END"]


def test_a_version_that_does_not_load_leaves_the_old_one_served(copy):
    with serving(copy.out) as server:
        shutil.copytree(copy.folder(1), damaged := copy.path / ".damaged")
        (damaged / "assets.extra" / "onnx" / "model.onnx").write_bytes(b"cut short")
        damaged.rename(copy.folder(2))
        wait_for(lambda: "does not load, so version 1 is still served" in server.process.stderr)
        assert server.predict(instances=["refund"]).headers["bertline-version"] == "1"
        [failed] = server.get(f"{server.url}/versions/2").json()["model_version_status"]
        assert (failed["state"], failed["status"]["error_code"]) == ("END", "UNKNOWN")
        push_again(copy)
        wait_for(lambda: server.metric("model_version") == 3)


def test_sigterm_lets_a_request_finish(out):
    with serving(out) as server:
        address, body = httpx.URL(server.url), b'{"instances": ["refund"]}'
        with socket.create_connection((address.host, address.port)) as connection:
            head = (
                f"POST {address.path}:predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
            )
            connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
            assert b"100 Continue" in connection.recv(100)
            server.process.process.terminate()
            server.process.process.join(0.5)
            connection.sendall(body)
            assert b'"label":"billing"' in connection.makefile("rb").read()
        assert server.process.wait(10).returncode == 0


def test_versions_of_release_0_3_are_served(tmp_path):
    shutil.unpack_archive(FIXTURES / "format-1-tagging.tar.xz", tmp_path)
    [version] = (path.parent for path in tmp_path.rglob("saved_model.pb"))
    expected = predictor.predict(str(version), {"text": TEXTS})
    with serving(version) as server:
        assert server.predict(inputs=TEXTS).json()["outputs"]["entities"] == expected["entities"].tolist()


def test_a_serving_folder_may_be_mounted_under_any_name(out, tmp_path):
    with serving(shutil.copytree(out / "serving", tmp_path / "models")) as server:
        assert server.url.endswith("/v1/models/models") and server.predict(inputs=["a"]).status_code == 200


def test_bad_options_are_named(out, server, tmp_path):
    (tmp_path / "token").write_text("\n")
    for options, message in (
        (["--port", httpx.URL(server.url).port], "cannot listen on port"),
        (["--port", 0, "--token-file", tmp_path / "token"], "is empty"),
        (["--port", 0, "--log", tmp_path / "token"], "cannot write there"),
    ):
        finished = Started("serve", out, *options).wait(60)
        assert finished.returncode == 2 and message in finished.stderr
