"""Checkpoints from a mock of Hugging Face on the loopback interface, which can move its branches and fail."""

import hashlib
import shutil
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants, file_download

from checkpoints import complaint, edited, report, save, tiny
from helpers import invoke
from meshtwin.models import load_model, load_on_mesh, on_mesh

NAME, OLD, NEW = "owner/model", "a" * 40, "b" * 40
IDS = torch.arange(3, 9)[None]
GENERATE = ["generate", NAME, "Once", "--mesh", "1x1", "--max-new-tokens", 2]


class Hub(BaseHTTPRequestHandler):
    """The server's `faults` maps a file's name, or "*", to a status, to "hang up" or to "break off"."""

    def do_HEAD(self):
        hub, (revision, _, name) = self.server, self.path.partition(f"/{NAME}/resolve/")[2].partition("/")
        commit, fault = hub.branches.get(revision, revision), hub.faults.get(name, hub.faults.get("*"))
        if self.command == "GET" and name == "config.json":
            hub.branches |= hub.after_config
        if fault == "hang up":
            return None
        if isinstance(fault, int) or not name:
            return self._answer(fault or 401)
        if commit not in hub.folders:
            return self._answer(404, **{"X-Error-Code": "RevisionNotFound"})
        if not (path := hub.folders[commit] / name).is_file():
            return self._answer(404, **{"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data = path.read_bytes()
        self._answer(200, len(data), ETag=hashlib.sha256(data).hexdigest(), **{"X-Repo-Commit": commit})
        return self.command == "GET" and self.wfile.write(b"" if fault == "break off" else data)

    do_GET = do_HEAD

    def _answer(self, status, length=0, **headers):
        self.send_response(status)
        for key, value in {"Content-Length": length, **headers}.items():
            self.send_header(key, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The newer version has other weights, another config, and a chat template."""
    torch.manual_seed(0)
    old, new = (save(tiny(rms_norm_eps=each), tmp_path_factory.mktemp("model")) for each in (1e-6, 0.1))
    (old / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    (new / "chat_template.jinja").write_text("Tell me: {{ messages[0].content }}")
    return {OLD: old, NEW: new}


def only_loopback(host, *args, look_up=socket.getaddrinfo, **kwargs):
    if host != "127.0.0.1":
        pytest.fail(f"a request was about to go to {host}, and not to the mock")
    return look_up(host, *args, **kwargs)


@pytest.fixture
def hub(folders, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folders, server.branches, server.faults, server.after_config = dict(folders), {"main": OLD}, {}, {}
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # older releases keep a copy in the second
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # between retries
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def logits(name, **options):
    with load_on_mesh(name, "1x1", **options) as model:
        return model(IDS).logits


def last_line(*arguments):
    """huggingface_hub may have logged its retries before it."""
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout, type(result.exception)) == (1, "", SystemExit), result.output
    return result.stderr.splitlines()[-1]


def test_a_branch_that_moves_during_a_download_is_not_followed(hub, folders):
    hub.after_config = {"main": NEW}
    found = report(*GENERATE)
    assert (found["revision"], found["prompt_tokens"]) == (OLD, 4)
    assert found["text"] == report(GENERATE[0], folders[OLD], *GENERATE[2:])["text"]
    assert torch.equal(logits(NAME), logits(folders[NEW]))


def test_a_revision_can_be_chosen(hub, folders, tmp_path):
    hub.branches["v2"], short = NEW, ["--max-tokens", 8]
    assert torch.equal(logits(NAME, revision="v2"), logits(folders[NEW]))
    with on_mesh(NAME, "1x1", revision=NEW) as swap:
        assert swap.model.config.rms_norm_eps == load_model(NAME, revision="v2").config.rms_norm_eps == 0.1
    assert report(*GENERATE, "--revision", "v2")["prompt_tokens"] == len("Tell me: Once")
    for command, *options in [["mlp"], ["eval", *short], ["tune", *short, "--max-kl", 9, "-o", tmp_path / "p"]]:
        assert report(command, NAME, *options, "--mesh", "1x1", "--revision", "v2")["revision"] == NEW
    assert "has no revision 'v3'" in last_line(*GENERATE, "--revision", "v3")
    assert "is a folder, which has no revision" in complaint("mlp", folders[OLD], "--revision", "v2")


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("config.json", 401, "will serve you (HTTP 401)"),
        ("config.json", 503, "HTTP 503 for config.json"),
        ("generation_config.json", 429, "HTTP 429 for generation_config.json"),
        ("generation_config.json", "hang up", "generation_config.json"),
        ("chat_template.jinja", 500, "HTTP 500 for chat_template.jinja"),
        ("model.safetensors.index.json", 503, "HTTP 503 for model.safetensors.index.json"),
        ("model.safetensors.index.json", "break off", "the download of model.safetensors.index.json"),
        ("*", "hang up", "config.json"),
    ],
)
def test_a_failure_is_named_and_never_taken_for_a_missing_file(hub, name, fault, message):
    hub.faults[name] = fault
    assert message in (line := last_line(*GENERATE)) and "has no" not in line
    hub.faults.clear()
    assert load_model(NAME).generation_config.eos_token_id == [7, 9]


@pytest.mark.parametrize("fault", ["hang up", 503])
def test_a_cached_model_needs_no_hub(hub, tmp_path, fault):
    expected = report(*GENERATE)["text"]
    if fault == "hang up":  # `hf download` does not note which files do not exist
        shutil.rmtree(next(tmp_path.glob("cache/*/.no_exist")))
    hub.faults["*"] = fault
    assert report(*GENERATE)["text"] == expected


@pytest.mark.parametrize("sharded", [False, True])
def test_a_config_may_name_its_weights(hub, folders, tmp_path, sharded):
    torch.manual_seed(1)
    other, name = tiny(), "other.safetensors" + ".index.json" * sharded
    other.save_pretrained(tmp_path / "other", max_shard_size="200KB" if sharded else "1GB")
    hub.folders[OLD] = both = edited(folders[OLD], tmp_path / "both", "config.json", transformers_weights=name)
    for file in (tmp_path / "other").glob("model*"):
        data = file.read_bytes().replace(b'"model-', b'"other-') if file.suffix == ".json" else file.read_bytes()
        (both / file.name.replace("model", "other")).write_bytes(data)
    for source in (both, NAME):
        assert torch.equal(logits(source), logits(tmp_path / "other"))
        assert all(
            torch.equal(load_model(source).state_dict()[key], each) for key, each in [*other.state_dict().items()][:9:4]
        )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("adapter_model.bin", "never pickles"),
        ("../x.safetensors", "inside its folder"),
        ("\x1bc.safetensors", "plain files"),
    ],
)
def test_a_config_may_not_name_just_any_file(folders, tmp_path, name, message):
    with pytest.raises(ValueError, match=message):
        logits(edited(folders[OLD], tmp_path / "model", "config.json", transformers_weights=name))
