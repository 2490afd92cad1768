import json
import signal
import time

import pytest

from commands.tune.budget import parse_duration
from common.errors import InputError
from pipeline.settings import load_settings
from tests.cli import Started, run
from tests.toys import messages, toy_weights, write_csv, write_encoder


@pytest.fixture
def config(tmp_path):
    write_csv(tmp_path / "data.csv", messages(500))
    write_encoder(tmp_path / "encoder", toy_weights(word_scale=0.001))
    (tmp_path / "job.yaml").write_text(
        "data: data.csv\nencoder: encoder\nout: out\nfloors: {accuracy: 0.5}\n"
    )
    return tmp_path / "job.yaml"


def tuned(*arguments):
    finished = Started("tune", *arguments, "--json").wait()
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout) | {"stderr": finished.stderr}


@pytest.mark.long
def test_a_killed_search_goes_on_and_its_settings_give_the_loss_that_it_found(config):
    better = write_encoder(config.with_name("better"))
    broken = write_encoder(config.with_name("broken"), num_hidden_layers=3)
    command = [config, "--encoders", better, broken, "--budget", "45s", "--out", config.with_name("{a} 5%")]
    first = Started("tune", *command)
    while "trial 2" not in first.stderr:
        assert first.process.is_alive(), first.stderr
        time.sleep(0.02)
    first.process.kill()
    assert first.wait().returncode == -signal.SIGKILL
    cut_off = first.stderr.partition("trial 2")[2].splitlines()[0]

    found = tuned(*command)
    assert found["stderr"].startswith(f"trial 2{cut_off}") and "the given settings" not in found["stderr"]
    assert found["trials"]["complete"] >= 3 and found["best"]["loss"] < found["default"]["loss"]
    assert "it failed: The encoder" in found["stderr"]
    assert found["best"]["accuracy"] >= found["default"]["accuracy"]
    settings = load_settings(found["output"], {}, [])
    assert (settings.encoder, settings.floors) == (str(better), {"accuracy": 0.5})
    assert run(found["output"])["training"]["validation"]["loss"] == pytest.approx(found["best"]["loss"])


def test_a_budget_cuts_off_a_trial_that_would_never_end_and_leaves_the_settings_alone(config):
    endless = ["--epochs", 10**6, "--set", f"patience={10**6}"]
    found = tuned(config, *endless, "--budget", "8s")
    assert (found["settings"], found["default"], found["trials"]["complete"]) == ({}, None, 0)
    assert load_settings(found["output"], {}, []) == load_settings(
        str(config), {"epochs": 10**6}, endless[3:]
    )
    # The budget is for all sittings together.
    assert "trial" not in tuned(config, *endless, "--budget", "8s")["stderr"]


def test_budgets_as_people_write_them():
    assert [parse_duration(text) for text in ("90s", "45 min", "1.5H", "2 hours")] == [90, 2700, 5400, 7200]
    for text in ("30", "0m", "soon", "999999h"):
        with pytest.raises(InputError, match="with its unit"):
            parse_duration(text)
