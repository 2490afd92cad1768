"""Cron expressions, systemd timers and crontab lines."""
