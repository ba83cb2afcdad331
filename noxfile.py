"""Project tasks.

Those with `python=False` run in the current environment, which needs `pip install -e ".[dev]" -c constraints.txt`.
The others install what they need under .nox/, or use the current environment with `nox --no-venv --no-install`.
"""

import os
import re
import shutil
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import nox

nox.options.sessions = ["lint", "test"]
nox.options.default_venv_backend = "uv|virtualenv"

ROOT = Path(__file__).parent
NODE_PEERS = ROOT / "tests" / "node"


@nox.session(reuse_venv=True)
def schema(session):
    """Check, patch and merge the upstream schemas, from MCP_SCHEMA_DIR or their pinned URLs."""
    session.run("python", "-m", "codegen", "schema")


@nox.session(reuse_venv=True)
def gen(session):
    """Write generated/ and the capability matrix page from the merged schema."""
    session.install("datamodel-code-generator", "jinja2", "ruff", "-c", "constraints.txt")
    session.run("python", "-m", "codegen", "gen")


@nox.session(reuse_venv=True)
def lint(session):
    """Style, types, the direction of imports, and that generated code is current."""
    session.install("-e", ".[dev]", "-c", "constraints.txt")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy", "--strict")
    session.run("lint-imports")
    session.run("python", "-m", "codegen", "gen", "--check")


@nox.session(reuse_venv=True)
def test(session):
    """The tests."""
    session.install("-e", ".[test]", "-c", "constraints.txt")
    session.run("pytest", "-n", "auto", *session.posargs)


@nox.session(reuse_venv=True)
def docs(session):
    """Build the manual and the API reference in build/website/site. Then try the site in Chromium."""
    session.install("-e", ".[docs,test]", "-c", "constraints.txt")
    session.run("python", "website/pages.py")
    session.run("zensical", "build", "--strict", "--config-file", "build/website/mkdocs.yml")
    session.run("pytest", "tests/website/suite.py", *session.posargs)


@nox.session(reuse_venv=True)
def fuzz(session):
    """Fuzz the parsers with new random input. FUZZ_EXAMPLES sets the number of inputs for each property."""
    session.install("-e", ".[test]", "-c", "constraints.txt")
    examples = os.environ.get("FUZZ_EXAMPLES", "20000")
    tests = ["tests/fuzz", "tests/server/test_uri_templates.py"]
    session.run("pytest", *tests, "--timeout=0", *session.posargs, env={"FUZZ_EXAMPLES": examples})


@nox.session(python=False)
def mcp1(session):
    """Install `mcp` 1.x for the gateway's tests, in a folder of its own inside the current environment."""
    prefix = session.run("python", "-c", "import sys; print(sys.prefix)", silent=True).strip()
    place = ("--python", prefix, "--target", f"{prefix}/mcp1")
    session.run("uv", "pip", "install", "-q", "--no-deps", *place, "-r", "tests/gateway/mcp1-requirements.txt")


@nox.session(python=False)
def conformance(session):
    """The official conformance suite, for the server, the gateway and the client. It needs Node 22 or later."""
    if not (NODE_PEERS / "node_modules").is_dir():
        with session.chdir(NODE_PEERS):
            session.run("npm", "install", "--no-package-lock")
    session.run("pytest", "-v", "-n", "2", "tests/conformance/suite.py", *session.posargs, env={"CI": "true"})


@nox.session(python=False)
def documents(session):
    """Every operation of the public OpenAPI documents, of which the tests take a sample. It needs the Node peers."""
    test = "tests/openapi/test_public_documents.py"
    session.run("pytest", "-s", test, "--timeout=0", *session.posargs, env={"OPENAPI_SAMPLE": "0", "CI": "true"})


@nox.session(python=False)
def soak(session):
    """Three workers on Redis under disconnects and restarts. It needs redis-server."""
    session.run("python", "-m", "tests.soak", *session.posargs)


@nox.session(python=False)
def crash(session):
    """Durable calls under 200 random faults, on SQLite and on Postgres. It needs redis-server and Postgres."""
    session.run("python", "-m", "tests.durable.crash", *session.posargs)


@nox.session(python=False)
def bench(session):
    """Measure this SDK beside its peers. It needs the `bench` extra and redis-server."""
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session(python=False)
@nox.parametrize("spec", ["python=3.11", "python"], ids=["oldest", "newest"])
def pythons(session, spec):
    """The tests on Python 3.11, and on the newest that conda-forge has. It needs micromamba and uv."""
    with TemporaryDirectory() as folder:
        prefix = Path(folder, "python")
        python = str(prefix / "bin" / "python")
        session.run("micromamba", "create", "-q", "-y", "-p", str(prefix), "-c", "conda-forge", spec)
        session.run("uv", "pip", "install", "-q", "--python", python, "-e", ".[test]", "-c", "constraints.txt")
        session.run(python, "--version")
        session.run(python, "-m", "pytest", "-n", "auto", *session.posargs)


@nox.session(python=False)
def windows(session):
    """The example over stdio and HTTP, batch files and process trees, with Windows' CPython under Wine.

    It needs micromamba, uv, and Debian's wine, wine64 and gcc-mingw-w64-x86-64-win32.
    """
    with TemporaryDirectory() as folder:
        python, prefix = Path(folder, "python"), Path(folder, "wine")
        wine = {"WINEPREFIX": str(prefix), "WINEDEBUG": "-all", "PYTHONPATH": None, "PYTHONDONTWRITEBYTECODE": None}
        # Python 3.12 calls a function that Wine 8 lacks.
        conda = ["-q", "-y", "-p", str(python), "--platform", "win-64", "-c", "conda-forge", "python=3.11"]
        session.run("micromamba", "create", *conda)
        target = ["--python-platform=windows", "--python-version=3.11", f"--target={python}/Lib/site-packages"]
        packages = [".", "--reinstall-package=duplex-mcp", "pytest", "pytest-asyncio", "pytest-timeout"]
        session.run("uv", "pip", "install", "-q", *target, *packages, "-c", "constraints.txt")
        try:
            session.run("wine", "winecfg", "-v", "win10", env=wine)
            library = str(prefix / "drive_c" / "windows" / "system32" / "bcryptprimitives.dll")
            session.run("x86_64-w64-mingw32-gcc", "-shared", "-o", library, "tests/windows/prng.c", "-ladvapi32")
            # Under Wine, Python needs pipes for its standard streams. A process that a test left would hold them open.
            script = ': | ("$@"; status=$?; wineserver --kill; exit $status) 2>&1 | cat'
            piped = ["bash", "-o", "pipefail", "-c", script, "-", "wine", str(python / "python.exe")]
            options = ["-v", "--timeout=600", *session.posargs]  # imports are slow there
            session.run(*piped, "-m", "pytest", "tests/windows/suite.py", *options, env=wine)
        finally:
            session.run("wineserver", "--kill", env=wine, success_codes=[0, 1])  # only this prefix's processes


@nox.session(python="3.11", venv_backend="uv")
def lowest(session):
    """The tests at the lowest declared version of each dependency."""
    # Unpinned, the peers would give way to our lowest versions, and be too old for the tests.
    peers = re.findall(r"^(?:fastmcp|mcp|openapi-core)==.*", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    session.install("-e", ".[test]", *peers, *_lowest_requirements())
    session.run("pytest", "-n", "auto", *session.posargs)


@nox.session(venv_backend="uv")
@nox.parametrize("source", ["wheel", "sdist", "git"], ids=["wheel", "sdist", "git"])
def release(session, source):
    """Install as a user would, and run the README's server outside the checkout. `git` installs the last commit."""
    with TemporaryDirectory() as folder:
        if source == "git":
            session.install(f"git+{ROOT.as_uri()}")
        else:
            session.run("uv", "build", f"--{source}", "--out-dir", folder, external=True)
            session.install(*map(str, Path(folder).glob("duplex_mcp-*")))
        shutil.copy(ROOT / "examples" / "deploy.py", folder)
        shutil.copy(ROOT / "tests" / "installed.py", folder)
        with session.chdir(folder):
            session.run("python", "installed.py")


def _lowest_requirements():
    project = nox.project.load_toml("pyproject.toml")["project"]
    declared = [*project["dependencies"], *chain.from_iterable(project["optional-dependencies"].values())]
    return [requirement.replace(">=", "==") for requirement in declared if ">=" in requirement]
