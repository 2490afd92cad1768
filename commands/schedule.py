"""`bertline schedule`: a systemd timer or a crontab line that calls `bertline run`."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import subprocess
from pathlib import Path

from common.console import Console
from common.digests import digest_of
from common.errors import InputError, RunFailed
from pipeline.environment import launcher_command
from pipeline.scheduling.cron import Cron
from pipeline.settings import Settings, load_settings

# A scheduler starts with a bare environment. These say where the runtime and the encoder's files are and
# which GPUs to use, and hold no secret.
_CARRIED = (
    "BERTLINE_CACHE",
    "XDG_CACHE_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_OFFLINE",
    "CUDA_VISIBLE_DEVICES",
)


def main(arguments: argparse.Namespace, console: Console) -> int:
    config, cron = Path(arguments.config).absolute(), Cron.parse(arguments.cron)
    settings = load_settings(str(config), {}, [])
    refuse_forced(settings)
    name = "bertline-" + (arguments.name or digest_of(str(config))[:8])
    if not re.fullmatch(r"[\w-]+", name, re.ASCII):
        raise InputError(f"--name {arguments.name}: use letters, digits, hyphens and underscores.")
    command = [
        *("/usr/bin/env", *(f"{key}={os.environ[key]}" for key in _CARRIED if key in os.environ)),
        # `out` is spelt out because its default depends on the working directory.
        *(*launcher_command(), "run", str(config), "--out", settings.out),
    ]
    if odd := [word for word in command if re.search(r"[\x00-\x1f\\]", word)]:
        raise InputError(
            f"A scheduler cannot pass on {odd[0]!r}: it holds a backslash or a control character."
        )

    if arguments.scheduler == "cron":
        line = crontab_line(name, cron, command)
        if arguments.install:
            _install_line(name, line)
        console.result(f"Installed in your crontab:\n{line}" if arguments.install else line)
    elif arguments.install:
        folder = _install_units(name, systemd_units(name, cron, command))
        console.result(
            f"Installed and started {name}.timer in {folder}.\n"
            "To have it run while you are logged out: loginctl enable-linger"
        )
    else:
        console.result(
            "\n".join(f"# {file}\n{text}" for file, text in systemd_units(name, cron, command).items())
        )
    return 0


def refuse_forced(settings: Settings) -> None:
    if settings.force:
        raise InputError(
            "force: a schedule with this setting would push every model, however bad. Remove it."
        )


def crontab_line(name: str, cron: Cron, command: list[str]) -> str:
    # Cron reads an unescaped % as the end of the command, even inside quotes.
    escaped = shlex.join(command).replace("%", "\\%")
    return f"{cron} {escaped} # {name}"


def systemd_units(name: str, cron: Cron, command: list[str]) -> dict[str, str]:
    escapes = str.maketrans({'"': '\\"', "%": "%%", "$": "$$"})
    words = " ".join(f'"{word.translate(escapes)}"' for word in command)
    calendars = "".join(f"OnCalendar={calendar}\n" for calendar in cron.calendars())
    heading = f"[Unit]\nDescription=Retraining: {name}\n\n"
    install = "[Install]\nWantedBy=timers.target\n"
    return {
        f"{name}.service": f"{heading}[Service]\nType=oneshot\nExecStart={words}\n",
        f"{name}.timer": f"{heading}[Timer]\n{calendars}Persistent=true\n\n{install}",
    }


def _install_line(name: str, line: str) -> None:
    current = _call("crontab", "-l", harmless="no crontab").splitlines()
    others = [other for other in current if not other.endswith(f" # {name}")]
    _call("crontab", "-", text="\n".join([*others, line, ""]))


def _install_units(name: str, units: dict[str, str]) -> Path:
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "systemd" / "user"
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in units.items():
        (folder / file).write_text(text)
    _call("systemctl", "--user", "daemon-reload")
    _call("systemctl", "--user", "enable", "--now", f"{name}.timer")
    return folder


def _call(*command: str, text: str = "", harmless: str | None = None) -> str:
    """A failure to list the crontab must not pass for an empty one, and have it overwritten."""
    try:
        result = subprocess.run(
            command,
            input=text,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            env=os.environ | {"LC_ALL": "C"},
        )
    except FileNotFoundError:
        raise RunFailed(f"There is no {command[0]} here. Choose the other scheduler with --with.") from None
    if result.returncode and not (harmless and harmless in result.stderr):
        raise RunFailed(f"`{' '.join(command)}` failed: {result.stderr.strip()}")
    return result.stdout
