import json
import subprocess
import sys

import pytest

from commands.cli.arguments import parse
from common.errors import InputError
from models.tasks import TASKS
from pipeline.settings import Settings, load_settings
from tests import ROOT
from tests.cli import Started, bertline
from tests.toys import messages, write_csv


def test_options_override_the_file_and_paths_are_relative_to_their_origin(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs" / "job.yaml").write_text(
        "Data: rows.csv\ntest-data: gs://b/t.csv\nlabel: no\n"
        "text: [1, 2.0]\nepochs: 9\ngroup:\nfloors: {f1: 0.5}\n"
    )
    monkeypatch.chdir(tmp_path)
    settings = load_settings(
        "jobs/job.yaml", {"epochs": "2", "out": "here"}, ["floors.accuracy=.9", "hidden_layers=[8,4]"]
    )
    assert (settings.data, settings.out) == (str(tmp_path / "jobs" / "rows.csv"), str(tmp_path / "here"))
    assert (settings.test_data, settings.group, settings.epochs) == ("gs://b/t.csv", None, 2)
    assert (settings.label, settings.text) == (("no",), ("1", "2.0"))
    assert (settings.floors, settings.hidden_layers) == ({"f1": 0.5, "accuracy": 0.9}, (8, 4))


@pytest.mark.parametrize(
    "words", ["out --explain a b", "--explain out a b", "out a --explain b", "out a b --explain"]
)
def test_an_option_may_appear_anywhere_among_the_texts(words):
    arguments = parse(["predict", *words.split()])
    assert (arguments.model, arguments.texts, arguments.explain) == ("out", ["a", "b"], True)


def test_a_text_may_look_like_an_option_but_a_mistyped_option_is_refused():
    for words in (["out", "--", "-x"], ["out", "--explain", "--", "-x"]):
        assert parse(["predict", *words]).texts == ["-x"]
    with pytest.raises(SystemExit):
        parse(["predict", "out", "--explian", "a"])


def test_all_bad_settings_are_reported_in_one_message():
    with pytest.raises(InputError) as caught:
        load_settings(None, {"epochs": "0"}, ["lerning_rate=1", "pooling=sum", "floors.accuracy=90"])
    for phrase in (
        "epochs = '0'",
        "Did you mean learning_rate?",
        "pooling = 'sum'",
        "floors.accuracy = '90'",
    ):
        assert phrase in str(caught.value)


@pytest.mark.parametrize("assignment", ["window=true", "windows=4"])
def test_mixing_up_window_and_windows_explains_both(assignment):
    with pytest.raises(InputError, match=r"latest subfolders.*sliding windows"):
        load_settings(None, {}, [assignment])


def test_settings_that_may_hold_secrets_are_not_recorded():
    assert "s3cret" not in json.dumps(Settings(notify="tell s3cret", beam_args="--token=s3cret").recorded())


def test_every_setting_is_documented_and_every_example_is_valid():
    manual = (ROOT / "docs" / "settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in manual] == []
    examples = sorted(ROOT.glob("examples/**/*.yaml"))
    settings = [load_settings(str(path), {}, []) for path in examples]
    assert all(example.data for example in settings) and {example.task for example in settings} == set(TASKS)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--data", "{folder}/missing.csv"], "no data file at"),
        (["{data}"], "write --data"),
        (["--data", "{data}", "--encoder", "{folder}"], "no readable config.json"),
        (["--data", "{data}", "--label", "kind"], "no column 'kind'"),
        (["--data", "{data}", "--task", "poetry"], "not one of: classification"),
        (["--data", "{data}", "--set", "max_length=100"], "at most 64 tokens"),
        (["--data", "{data}", "--out", "{folder}/a[1]"], "none of * ? [ ]"),
        (["--data", "{folder}", "--out", "{folder}/inside"], "Keep --out outside"),
        (["--data", "{data}", "--set", "must_pass={data}"], "would be trained on"),
        (["--data", "{chinese}"], "bert-base-multilingual-cased"),
    ],
)
def test_bad_input_exits_2_before_training(tmp_path, tmp_path_factory, encoder, arguments, cause):
    paths = {
        "folder": tmp_path,
        "data": write_csv(tmp_path / "data.csv", messages(90)),
        "chinese": write_csv(
            tmp_path / "chinese.csv", [(f"我的包裹还没有到{n}", "ab"[n % 2]) for n in range(90)]
        ),
    }
    options = [argument.format(**paths) for argument in arguments]
    finished = Started("run", "--encoder", encoder, "--out", tmp_path_factory.mktemp("out"), *options).wait()
    assert (finished.returncode, finished.stdout) == (2, "")
    assert cause in finished.stderr
    assert "Traceback" not in finished.stderr and "] transform" not in finished.stderr


def test_check_counts_rows_labels_and_tokens(tmp_path, encoder):
    rows = messages(300)
    data = write_csv(
        tmp_path / "data.tsv", [*rows, rows[0], ("", "bug"), ("refund " * 99, "\x1b[31mred")], separator="\t"
    )
    findings = json.loads(bertline("check", "--data", data, "--encoder", encoder, "--json").stdout)
    assert (findings["rows"]["read"], findings["rows"]["skipped"], findings["max_length"]) == (303, 1, 64)
    assert findings["labels"] == {"billing": 101, "bug": 100, "delivery": 100, "\x1b[31mred": 1}
    assert findings["truncated_share"] == 1 / findings["sampled_rows"]
    printed = bertline("check", "--data", data, "--encoder", encoder)
    for phrase in (
        "tab-separated",
        "line 303: no text",
        "up to 16",
        "1 repeat",
        "0.00% of tokens are unknown",
    ):
        assert phrase in printed.stdout
    assert printed.stderr == "" and "\x1b" not in printed.stdout


def test_light_commands_and_change_detection_never_import_tensorflow():
    modules = "commands.cli.main, commands.models, commands.rollback, commands.schedule, commands.run"
    modules += ", commands.report, pipeline.report.charts"
    script = (
        f"import sys, {modules}; print(sorted({{'tensorflow', 'apache_beam', 'tfx'}} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
