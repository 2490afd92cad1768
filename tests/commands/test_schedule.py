import os
import shutil
import subprocess
import sys

import pytest

from commands.schedule import crontab_line, systemd_units
from common.errors import InputError
from pipeline.scheduling.cron import Cron
from tests.cli import bertline

AWKWARD = """it's 100% "fine" $HOME `id`; #"""
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")


@pytest.mark.parametrize(
    ("cron", "calendars"),
    [
        ("0 3 * * 1", ["Mon *-*-* 03:00:00"]),
        ("*/20 8-10 * JAN,jul 5-7", ["Sun,Fri,Sat *-01,07-* 08,09,10:00,20,40:00"]),
        ("5 0 1 * *", ["*-*-01 00:05:00"]),
        ("0 0 13 * fri", ["*-*-13 00:00:00", "Fri *-*-* 00:00:00"]),
    ],
)
def test_cron_becomes_the_same_moments_for_systemd(cron, calendars):
    assert Cron.parse(cron).calendars() == calendars


@pytest.mark.parametrize(
    "cron", ["0 3 * *", "60 3 * * 1", "0 3 * * monday", "0 5-3 * * *", "*/0 * * * *", "0 3 * * 1;id"]
)
def test_bad_cron_is_refused(cron):
    with pytest.raises(InputError, match="--cron"):
        Cron.parse(cron)


def test_the_crontab_line_survives_cron_and_the_shell():
    command = crontab_line("name", Cron.parse("0 3 * * 1"), ["printf", "%s", AWKWARD]).split(" ", 5)[5]
    assert "%" not in command.replace("\\%", "")
    assert subprocess.check_output(["sh", "-c", command.replace("\\%", "%")], text=True) == AWKWARD


@needs_systemd
def test_systemd_accepts_the_units(tmp_path):
    units = systemd_units("job", Cron.parse("*/20 0 13 * 5-7"), ["/usr/bin/env", "printf", AWKWARD])
    for file, text in units.items():
        (tmp_path / file).write_text(text)
    result = subprocess.run(
        ["systemd-analyze", "verify", *(tmp_path / file for file in units)], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert r'''"it's 100%% \"fine\" $$HOME `id`; #"''' in units["job.service"]


@pytest.fixture
def machine(tmp_path):
    """Stand-ins for crontab and systemctl, so that the real user's schedules are never touched."""
    programs = {
        "crontab": f'if [ "$1" = -l ]; then cat {tmp_path}/table; else cat > {tmp_path}/table; fi',
        "systemctl": f'echo "$@" >> {tmp_path}/calls',
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "job.yaml").write_text("data: rows.csv\n")
    return {
        "env": os.environ | {"PATH": f"{tmp_path}:/usr/bin:/bin", "XDG_CONFIG_HOME": str(tmp_path)},
        "cwd": tmp_path,
    }


def test_installing_replaces_our_line_and_keeps_the_others(tmp_path, machine):
    install = ["schedule", "job.yaml", "--with", "cron", "--install"]
    # A crontab that cannot be listed is left alone.
    assert "crontab -l` failed" in bertline(*install, expect=1, **machine).stderr
    (tmp_path / "table").write_text("@daily backup\n")
    bertline(*install, **machine)
    bertline(*install, "--cron", "0 4 * * 2", **machine)
    other, ours = (tmp_path / "table").read_text().splitlines()
    assert other == "@daily backup"
    assert (
        ours.startswith("0 4 * * 2 ")
        and f"{sys.executable} -P -m bertline run {tmp_path}/job.yaml --out {tmp_path}/out #" in ours
    )


def test_installing_a_timer(tmp_path, machine):
    bertline("schedule", "job.yaml", "--name", "tickets", "--install", **machine)
    assert "OnCalendar=Mon *-*-* 03:00:00" in (tmp_path / "systemd/user/bertline-tickets.timer").read_text()
    assert (
        tmp_path / "calls"
    ).read_text() == "--user daemon-reload\n--user enable --now bertline-tickets.timer\n"
