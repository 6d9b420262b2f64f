import os
import signal

import pytest
import torch
from helpers import prose

from recipes.music import midi
from training import progress

# A job in a shell's background ignores Ctrl-C, and so would the commands that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):  # likewise, tests under `nohup` would ignore a closed terminal
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FLATGPT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)
    progress.find_spec = lambda name: None  # drawing loss.png would take longer than most runs here


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path_factory, monkeypatch):
    """No test meets the runs of the checkout, or leaves a file there."""
    monkeypatch.chdir(tmp_path_factory.mktemp("working"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A folder of twenty small documents."""
    folder = tmp_path_factory.mktemp("corpus")
    for number in range(20):
        (folder / f"{number:02}.txt").write_text(prose(60, number), encoding="utf-8")
    return folder


@pytest.fixture(params=["cpu", "cuda", "mps"])
def device(request):
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if not present.get(request.param, True):
        pytest.skip(f"no {request.param} device")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def codec():
    """The music recipe's tokenizer."""
    pytest.importorskip("miditok")
    return midi.open_codec(midi.describe_remi(8))
