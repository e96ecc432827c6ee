"""The `sseproxy` command, on a disk that is full once a file has 100 KB."""

import resource

from sseproxy.cli.main import main

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    main()
