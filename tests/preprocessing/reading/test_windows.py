import os
import time
from pathlib import Path

import pytest

from common.errors import InputError
from preprocessing.reading.sources import find_sources
from preprocessing.settings import DataSettings
from tests.preprocessing.helpers import read_dataset
from tests.toys import messages, write_csv


def add(folder, *spans):
    for span in spans:
        write_csv(folder / span / "rows.csv", messages(30, seed=span))


def window(folder, size):
    sources = find_sources(DataSettings(data=str(folder), window=size))
    return [str(Path(source.path).parent.relative_to(folder)) for source in sources]


@pytest.mark.parametrize(
    "spans",
    [
        ["week-8", "Week_9", "week-10"],
        ["2026-12-21", "2026-12-28", "2027-1-4"],
        ["2026-W52", "2026-W53", "2027-W01"],
        ["2026/12/21", "2026/12/28", "2027/01/04"],
        ["20261221", "20261228", "20270104"],
        ["99", "100", "2026"],
    ],
)
def test_the_latest_spans_are_taken_by_their_numbers(tmp_path, spans):
    add(tmp_path, *spans)
    assert window(tmp_path, 2) == spans[1:]
    assert window(tmp_path, 5) == spans


def test_missing_late_and_still_empty_weeks(tmp_path):
    add(tmp_path, "1", "2", "3", "4", "6", "7", "archive")
    (tmp_path / "8").mkdir()
    assert window(tmp_path, 4) == ["3", "4", "6", "7"]
    add(tmp_path, "5")
    assert window(tmp_path, 4) == ["4", "5", "6", "7"]


@pytest.mark.parametrize(
    ("spans", "cause"),
    [
        (["28-12-2026", "04-01-2027"], "year first"),
        (["28-12-26", "04-01-27"], "year first"),
        (["28122026", "04012027"], "year first"),
        (["week-52-2026", "week-1-2027"], "year first"),
        (["week-3", "week-3-fixed"], "which of 'week-3"),
        (["dec-2026", "jan-2027"], "which of 'dec-2026' and 'jan-2027'"),
        (["new"], "dated or numbered"),
    ],
)
def test_names_that_cannot_be_ordered_are_refused(tmp_path, spans, cause):
    add(tmp_path, *spans)
    with pytest.raises(InputError, match=cause):
        window(tmp_path, 1)


def test_slice_columns_reach_the_test_split_and_only_its_file_needs_them(tmp_path):
    data = write_csv(tmp_path / "data.csv", messages(90))
    rows = [(*row, " Web" if index % 2 else "web") for index, row in enumerate(messages(9, seed=1))]
    test = write_csv(tmp_path / "test.csv", rows, ("text", "label", "Channel"))
    dataset = read_dataset(DataSettings(data=str(data), test_data=str(test), slices="channel"))
    assert dataset.splits["test"]["slice:channel"].to_pylist() == ["web"] * 9
    with pytest.raises(InputError, match="no column 'channel' for slices"):
        read_dataset(DataSettings(data=str(data), slices="channel"))


def age(folder, days):
    for path in folder.rglob("*.csv"):
        os.utime(path, (time.time() - days * 86400,) * 2)


def test_what_is_left_out_is_reported(tmp_path):
    add(tmp_path, "week-1", "week-2", "week-3", "archive", "other")
    notes = read_dataset(DataSettings(data=str(tmp_path), window=2)).account.notes
    assert "--window reads 'week-3', 'week-2', and leaves out 'week-1'." in notes
    assert "--window leaves out 'archive', 'other', since it reads only numbered subfolders." in notes


@pytest.mark.parametrize(
    "spans", [["week-51", "week-52", "week-1"], ["50", "53", "1", "2"], ["m11", "m12", "m1"]]
)
def test_numbers_that_start_again_stop_the_run(tmp_path, spans):
    add(tmp_path, *spans)
    with pytest.raises(InputError, match="seems to be newer"):
        window(tmp_path, 2)
    assert len(window(tmp_path, 4)) == len(spans)


def test_a_whole_year_of_weeks_is_told_from_the_next_by_the_files_times(tmp_path):
    add(tmp_path, *(f"week-{number}" for number in range(1, 53)))
    age(tmp_path, 7)
    add(tmp_path, "week-30")
    assert window(tmp_path, 1) == ["week-52"]
    add(tmp_path, "week-1")
    with pytest.raises(InputError, match=r"'week-1'.*newer than 'week-52'"):
        window(tmp_path, 1)


def test_newer_files_outside_the_numbered_subfolders_stop_the_run(tmp_path):
    add(tmp_path, "week-1", "week-2")
    (tmp_path / "latest").symlink_to("week-2")
    assert window(tmp_path, 1) == ["week-2"]
    (tmp_path / "latest").unlink()
    add(tmp_path, "latest")
    with pytest.raises(InputError, match="leave out 'latest'"):
        window(tmp_path, 1)
    (tmp_path / "latest").rename(tmp_path / "archive")
    age(tmp_path, 7)
    write_csv(tmp_path / "export.csv", messages(30))
    with pytest.raises(InputError, match=r"leave out 'export\.csv'"):
        window(tmp_path, 1)
