"""`python -m bertline` is the same as `bertline`."""

from bertline.launcher import main

main()
