"""Read the console as a person does, whatever the line breaks."""

import re


def printed(capsys):
    return " ".join(capsys.readouterr().out.split())


def messages_in(capsys):
    parts = re.split(r"^uniformity_monitor: ", capsys.readouterr().out, flags=re.M)
    return [" ".join(each.split()) for each in parts[1:]]
