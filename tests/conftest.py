import os
import shutil
from importlib.util import find_spec

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--gpu", metavar="DEVICE", help="run the GPU tests on DEVICE, such as cuda, and only those")
    parser.addoption("--real", action="store_true", help="run the tests on real checkpoints, and only those")
    parser.addoption("--no-extras", action="store_true", help="skip the tests of missing extras even when $CI is set")


def pytest_configure(config):
    if not config.getoption("--real"):
        os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_ignore_collect(collection_path, config):
    if collection_path.name.startswith("test_") and collection_path.suffix == ".py":
        suite = "real" if config.getoption("--real") else "gpu" if config.getoption("--gpu") else "tests"
        return collection_path.parent.name != suite or None


@pytest.hookimpl(tryfirst=True)  # before -k and -m deselect
def pytest_collection_modifyitems(items):
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker("browser")
        if {"browser", "require_python_backend"} & set(item.fixturenames):
            item.add_marker("slow")


@pytest.fixture(scope="session")
def boot_bridge(pytestconfig):
    """Returns `TransformerBridge.boot_transformers`. If it is missing, skips, or fails in CI without --no-extras."""
    if find_spec("transformer_lens") is None:
        is_required = os.environ.get("CI") and not pytestconfig.getoption("--no-extras")
        (pytest.fail if is_required else pytest.skip)("needs the transformer-lens extra")
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers


@pytest.fixture(scope="session")
def require_python_backend():
    """Skips the test where torch lacks the API that fake_device.py is built on."""
    import torch

    if torch.__version__ < "2.10":
        pytest.skip("torch before 2.10 cannot register a device backend from Python")


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH, or in $CHROMIUM")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--enable-unsafe-swiftshader"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def open_report(browser, tmp_path):
    """Returns a function that opens a report offline. An HTTP request or a console error fails the test."""
    context, errors = browser.new_context(offline=True), []

    def open_page(result):
        file = tmp_path / f"page{len(context.pages)}.html"
        file.write_text(result if isinstance(result, str) else result.html(), encoding="utf-8")
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: request.url.startswith("http") and errors.append(request.url))
        page.goto(file.as_uri(), timeout=120_000)
        page.wait_for_selector("body[data-ready]", timeout=120_000)
        return page

    yield open_page
    context.close()
    assert errors == []


@pytest.fixture
def cli(capsys):
    """Returns a function that runs the CLI in this process and returns (exit status, stdout, stderr)."""
    from cutaway.cli import main

    def run_cli(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as error:
            status = error.code
        return status, *capsys.readouterr()

    return run_cli


@pytest.fixture
def device(pytestconfig):
    """The device that the GPU tests compare with the CPU."""
    return pytestconfig.getoption("--gpu")
