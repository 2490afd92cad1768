import os
import shutil

import pytest
from hypothesis import settings

from tests import ROOT, cli, toys  # noqa: F401 - `cli` sets the environment before TensorFlow is imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# What `.ci/run` cannot provide. In CI, a skip for any other reason is a failure.
ALLOWED_SKIPS = (
    "the public data sets",
    "can use this machine's GPU",
    "network namespace",
    "Flink job server",
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    is_allowed = any(reason in str(report.longrepr) for reason in ALLOWED_SKIPS)
    if report.skipped and os.environ.get("CI") and not is_allowed:
        report.outcome, report.longrepr = "failed", f"CI does not allow this skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return toys.write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def public_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("there is no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="session")
def two_devices():
    """One strategy for all tests, since the collective operations of two would get the same keys."""
    import tensorflow as tf

    return tf.distribute.MirroredStrategy([device.name for device in tf.config.list_logical_devices("CPU")])


def pytest_collection_finish(session):
    """Devices can be split only before TensorFlow's first operation."""
    if any("two_devices" in item.fixturenames for item in session.items):
        import tensorflow as tf

        [cpu] = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
