import os
import shutil
import sys
import warnings

import pytest

import dashtrain
from dashtrain.errors import DashtrainWarning
from dashtrain.kernels.llvm_kernel import LLVM
from tests.hosted import Hosted

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

for name in [name for name in os.environ if name.startswith("DASHTRAIN_") or name == "RANK"]:
    del os.environ[name]
os.environ["DASHTRAIN_STRICT"] = "1"  # The processes that tests start inherit it.
os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true", DASH_DISABLE_VERSION_CHECK="true")
os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable, GLOO_SOCKET_IFNAME=LOOPBACK)
if not shutil.which("nvidia-smi") and not shutil.which("rocm-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # Triton's programs then run in NumPy, on tensors on the host.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # The other workers use the other processors.
if driver := shutil.which("chromedriver"):
    os.environ.setdefault("SE_CHROMEDRIVER", driver)


@pytest.hookimpl(optionalhook=True)
def pytest_setup_options():
    from selenium.webdriver.chrome.options import Options

    options = Options()
    if browser := next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None):
        options.binary_location = browser
    for switch in (
        *("headless=new", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"),
        *("disable-background-networking", "disable-component-update", "window-size=1440,1000"),
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
    ):
        options.add_argument(f"--{switch}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium will not start as root with it.
    return options


@pytest.fixture(autouse=True, scope="session")
def compiled_loops():
    """Otherwise they would load in the middle of some test, and change the last digits of its statistics."""
    LLVM.wait()


@pytest.fixture(autouse=True)
def safety_net(request, monkeypatch):
    """A fault inside dashtrain raises, and a warning from it that the test does not expect fails the test.

    The warnings are recorded, since dashtrain catches the exception that an "error" filter would raise.
    """
    if request.node.get_closest_marker("planted_fault"):
        monkeypatch.delenv("DASHTRAIN_STRICT")
    with warnings.catch_warnings(record=True) as caught:  # Unlike `recwarn`, it keeps the test's filters.
        warnings.simplefilter("always", DashtrainWarning)
        yield
    unexpected = [str(each.message) for each in caught if issubclass(each.category, DashtrainWarning)]
    assert not unexpected, "dashtrain gave a warning that the test does not expect."


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch, safety_net):
    """Each test has its own default store and spool, and leaves no session open."""
    path = tmp_path / "store.db"
    monkeypatch.setenv("DASHTRAIN_STORE", str(path))
    monkeypatch.setenv("DASHTRAIN_SPOOL", str(tmp_path / "spool"))
    opened, original = [], dashtrain.Session.__init__

    def remembering(self, id, recorder):
        original(self, id, recorder)
        opened.append(self._run)

    monkeypatch.setattr(dashtrain.Session, "__init__", remembering)
    yield path
    for run in filter(None, opened):
        run.end()
        run.recorder.writer.join()


@pytest.fixture
def hosted(tmp_path, monkeypatch):
    """A server that is not started yet. Jobs have its token."""
    server = Hosted(tmp_path)
    monkeypatch.setenv("DASHTRAIN_TOKEN", server.token)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    yield server
    server.kill()
