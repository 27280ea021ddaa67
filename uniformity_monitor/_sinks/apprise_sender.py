"""A script that reads one line of JSON, and sends its messages through Apprise.

It has a process of its own, since Apprise logs URLs, draws from Python's random number generator,
and cannot be interrupted.
"""

import json
import sys


def main() -> int:
    import apprise

    job = json.loads(sys.stdin.readline())
    services = apprise.Apprise(job["urls"])
    sent = [
        services.notify(each["body"], each["title"], each["kind"], apprise.NotifyFormat.TEXT)
        for each in job["messages"]
    ]
    return 0 if all(sent) else 1


if __name__ == "__main__":
    sys.exit(main())
