"""Python imports this at its start, so a command's child processes get the stand-in too."""

from stand_in import aten, launches

launches.install()
aten.install()
