"""`bertline rollback`: makes an earlier version live."""

import argparse

from common.console import Console
from registry.push_check import check_in_fresh_process
from registry.serving_folder import ServingFolder


def main(arguments: argparse.Namespace, console: Console) -> int:
    restored, version = ServingFolder(arguments.out).roll_back(arguments.version, check_in_fresh_process)
    console.result(f"The model of version {restored} is live again, as version {version}.")
    return 0
