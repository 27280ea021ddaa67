"""`python -m uniformity_monitor` is the command line."""

from uniformity_monitor.cli import main

if __name__ == "__main__":
    main()
