"""Fake Cloud Storage, Kubeflow Pipelines and Vertex AI servers on loopback, for the real clients to call."""

import base64
import email
import hashlib
import itertools
import json
import re
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

PAGE_SIZE = 2


class StandIn:
    """Methods marked with `route` handle requests. `refusals` maps a regex on "METHOD path" to a status."""

    def __init__(self):
        self.requests, self.refusals, self.numbers = [], {}, itertools.count(1)
        stand_in = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                address = urlsplit(self.path)
                request = SimpleNamespace(
                    line=f"{self.command} {address.path}",
                    query=dict(parse_qsl(address.query)),
                    headers=self.headers,
                    body=self.rfile.read(int(self.headers.get("Content-Length", 0))),
                )
                status, body, *headers = stand_in.answer(request)
                body = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response(status)
                for name, value in [
                    ("Content-Length", len(body)),
                    ("Content-Type", "application/json"),
                    *headers,
                ]:
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_POST = do_PUT = do_DELETE = answer

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, request):
        self.requests.append(request)
        for pattern, status in self.refusals.items():
            if re.search(pattern, request.line):
                return error_response(status, "Refused on purpose.")
        for method in vars(type(self)).values():
            if match := re.fullmatch(getattr(method, "route", ""), request.line):
                return method(self, request, *map(unquote, match.groups()))
        return error_response(404, f"No route for {request.line}")


def route(pattern):
    def mark(method):
        method.route = pattern
        return method

    return mark


def error_response(status, message):
    return status, {"message": message, "error": {"code": status, "message": message}}


def page(items, token):
    start = int(token or 0)
    return items[start : start + PAGE_SIZE], str(start + PAGE_SIZE) if start + PAGE_SIZE < len(items) else ""


class Storage(StandIn):
    """One bucket, called "models"."""

    def __init__(self):
        super().__init__()
        self.objects, self.written, self._uploads = {}, [], {}

    def describe(self, name):
        content, updated = self.objects[name]
        checksums = {
            "md5Hash": hashlib.md5(content).digest(),
            "crc32c": google_crc32c.Checksum(content).digest(),
        }
        return {
            "name": name,
            "size": len(content),
            "generation": str(len(self.written) - self.written[::-1].index(name)),
            "updated": updated.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            **{kind: base64.b64encode(value).decode() for kind, value in checksums.items()},
        }

    def store(self, name, content):
        self.objects[name] = content, datetime.now(UTC)
        self.written.append(name)
        return 200, self.describe(name)

    @route("GET /storage/v1/b/models/o")
    def list(self, request):
        prefix, names = request.query.get("prefix", ""), set()
        for name in list(self.objects):
            if name.startswith(prefix):
                first, slash, _ = name.removeprefix(prefix).partition("/")
                names.add(prefix + first + slash if "delimiter" in request.query else name)
        page_items, token = page(sorted(names), request.query.get("pageToken"))
        items = [self.describe(name) for name in page_items if name in self.objects]
        prefixes = [name for name in page_items if name not in self.objects]
        return 200, {"items": items, "prefixes": prefixes} | ({"nextPageToken": token} if token else {})

    @route("GET (?:/download)?/storage/v1/b/models/o/(.+)")
    def get(self, request, name):
        if name not in self.objects:
            return error_response(404, "No such object.")
        return 200, self.objects[name][0] if request.query.get("alt") == "media" else self.describe(name)

    @route("DELETE /storage/v1/b/models/o/(.+)")
    def delete(self, request, name):
        return (204, b"") if self.objects.pop(name, None) else error_response(404, "No such object.")

    @route("POST /upload/storage/v1/b/models/o")
    def upload(self, request):
        if request.query["uploadType"] == "resumable":
            self._uploads[number := str(next(self.numbers))] = json.loads(request.body)["name"]
            return 200, {}, ("Location", f"{self.url}/uploads/{number}")
        boundary = email.message_from_string(
            f"Content-Type: {request.headers['Content-Type']}"
        ).get_boundary()
        parts = request.body.split(b"--" + boundary.encode())[1:3]
        metadata, content = (part.partition(b"\r\n\r\n")[2].removesuffix(b"\r\n") for part in parts)
        name = json.loads(metadata)["name"]
        generation = self.describe(name)["generation"] if name in self.objects else "0"
        if request.query.get("ifGenerationMatch", generation) != generation:
            return error_response(412, "Another generation is there.")
        return self.store(name, content)

    @route("POST /storage/v1/b/models/o/(.+)/copyTo/b/models/o/(.+)")
    def copy(self, request, source, name):
        return self.store(name, self.objects[source][0])

    @route(r"PUT /uploads/(\d+)")
    def finish_upload(self, request, number):
        return self.store(self._uploads[number], request.body)


class Kfp(StandIn):
    def __init__(self):
        super().__init__()
        self.experiments, self.runs, self.schedules = [], {}, {}
        self.states = [{"state": "SUCCEEDED"}]

    @route("GET /apis/v2beta1/healthz")
    def health(self, request):
        return 200, {"multi_user": False}

    @route("GET /apis/v2beta1/experiments")
    def list_experiments(self, request):
        name = json.loads(request.query["filter"])["predicates"][0]["stringValue"]
        return 200, {
            "experiments": [
                experiment for experiment in self.experiments if experiment["display_name"] == name
            ]
        }

    @route("POST /apis/v2beta1/experiments")
    def create_experiment(self, request):
        self.experiments.append(json.loads(request.body) | {"experiment_id": str(next(self.numbers))})
        return 200, self.experiments[-1]

    @route("POST /apis/v2beta1/runs")
    def create_run(self, request):
        self.runs[name := f"run-{next(self.numbers)}"] = json.loads(request.body)
        return 200, {"run_id": name}

    @route("GET /apis/v2beta1/runs/(.+)")
    def get_run(self, request, name):
        return 200, {"run_id": name} | self.states.pop(0)

    @route("POST /apis/v2beta1/recurringruns")
    def create_schedule(self, request):
        self.schedules[name := f"schedule-{next(self.numbers)}"] = json.loads(request.body)
        return 200, {"recurring_run_id": name}

    @route("GET /apis/v2beta1/recurringruns")
    def list_schedules(self, request):
        schedules = [
            {"recurring_run_id": key, "display_name": schedule["display_name"]}
            for key, schedule in self.schedules.items()
        ]
        page_items, token = page(schedules, request.query.get("page_token"))
        return 200, {"recurringRuns": page_items, "next_page_token": token}

    @route("DELETE /apis/v2beta1/recurringruns/(.+)")
    def delete_schedule(self, request, name):
        del self.schedules[name]
        return 200, {}


class Vertex(StandIn):
    PARENT = "projects/shop/locations/europe-west4"

    def __init__(self):
        super().__init__()
        self.runs, self.schedules, self.jobs = {}, {}, {}
        self.states = [{"state": "PIPELINE_STATE_SUCCEEDED"}]
        # A test sets this to a function that starts a job's worker pools and returns a getter of its state.
        self.train = None

    @route(f"POST /v1/{PARENT}/pipelineJobs")
    def create_run(self, request):
        self.runs[name := f"{self.PARENT}/pipelineJobs/{request.query['pipelineJobId']}"] = json.loads(
            request.body
        )
        return 200, {"name": name}

    @route(f"GET /v1/({PARENT}/pipelineJobs/.+)")
    def get_run(self, request, name):
        state = self.states.pop(0)
        return (
            error_response(state, "A transient error.")
            if isinstance(state, int)
            else (200, {"name": name} | state)
        )

    @route(f"POST /v1/{PARENT}/schedules")
    def create_schedule(self, request):
        self.schedules[name := f"{self.PARENT}/schedules/{next(self.numbers)}"] = json.loads(request.body)
        return 200, {"name": name}

    @route(f"GET /v1/{PARENT}/schedules")
    def list_schedules(self, request):
        schedules = [
            {"name": key, "displayName": schedule["displayName"]} for key, schedule in self.schedules.items()
        ]
        page_items, token = page(schedules, request.query.get("pageToken"))
        return 200, {"schedules": page_items, "nextPageToken": token}

    @route(f"DELETE /v1/({PARENT}/schedules/.+)")
    def delete_schedule(self, request, name):
        del self.schedules[name]
        empty = {"@type": "type.googleapis.com/google.protobuf.Empty"}
        return 200, {"name": f"{name}/operations/1", "done": True, "response": empty}

    @route(f"POST /v1/{PARENT}/customJobs")
    def create_job(self, request):
        pools = json.loads(request.body)["jobSpec"]["workerPoolSpecs"]
        self.jobs[name := f"{self.PARENT}/customJobs/{next(self.numbers)}"] = self.train(pools)
        return 200, {"name": name}

    @route(f"GET /v1/({PARENT}/customJobs/.+)")
    def get_job(self, request, name):
        return 200, {"name": name} | self.jobs[name]()

    @route(f"POST /v1/({PARENT}/customJobs/.+):cancel")
    def cancel_job(self, request, name):
        del self.jobs[name]
        return 200, {}
