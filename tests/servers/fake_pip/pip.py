"""A fake of `python -m pip`, whose one dependency has a separate wheel for each Python version.

FAKE_PIP_PYTHON_VERSION is the version that it installs for. With FAKE_PIP_OFFLINE, any command
that needs the package index fails.
"""

import argparse
import os
import sys
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("command", choices=["install", "download", "wheel"])
parser.add_argument("paths", nargs="*", type=Path)
parser.add_argument("-r", dest="requirements", type=Path)
parser.add_argument("--dest", "--wheel-dir", type=Path)
parser.add_argument("--find-links", type=Path)
parser.add_argument("--python-version")
parser.add_argument("--only-binary")
parser.add_argument("--no-deps", action="store_true")
parser.add_argument("--no-index", action="store_true")
options = parser.parse_intermixed_args()

if "FAKE_PIP_OFFLINE" in os.environ and not options.no_index:
    sys.exit("ERROR: the package index is unreachable")
assert all(path.exists() for path in filter(None, [*options.paths, options.requirements]))
# The dependencies of Shardline and of KerasHub would replace the image's TensorFlow.
assert options.no_deps == (bool(options.paths) or options.requirements.name == "no-deps.txt")
if options.command == "wheel":
    (options.dest / "shardline-0-py3-none-any.whl").touch()
elif options.command == "download":
    (options.dest / f"dependency-{options.python_version}.whl").touch()
elif options.no_index:
    version = os.environ["FAKE_PIP_PYTHON_VERSION"]
    assert (options.find_links / f"dependency-{version}.whl").exists()
    assert options.paths or not options.no_deps
