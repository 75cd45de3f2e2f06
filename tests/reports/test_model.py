"""`compare()` holds a port to the PyTorch modules that run beside it."""

import copy
import json
import linecache

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import meshtwin as ttnn
from checkpoints import tiny
from helpers import ROOT, parts, put, python, read
from meshtwin.models import load_on_mesh
from meshtwin.reports.model import matching, spool
from ports import linear, mlp_stack, norm, port_of_gpt2, port_of_stack, reduced

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")


@pytest.fixture
def mesh(open_mesh):
    return open_mesh(1, 4)


def compared(*steps, **options):
    with ttnn.compare(**options) as report, torch.no_grad():
        for step in steps:
            step()
    return report


def stack_report(mesh, planted=None, style=None, model_first=False, dtype=torch.float32):
    model, x = mlp_stack(layers=2).to(dtype), torch.randn(1, 1, 8, 128).to(dtype)
    steps = [lambda: port_of_stack(mesh, model, x, planted, style), lambda: model(x)]
    return compared(*steps[:: -1 if model_first else 1])


def follows(report, at_least=1):
    assert report.divergence is None and report.reference.matched >= at_least, report.table()
    return True


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("style", "model_first"), [(None, True), ("fused", False)])
def test_a_sound_port_follows_to_float32s_rounding(mesh, style, model_first, dtype):
    report = stack_report(mesh, None, style, model_first, dtype)
    assert follows(report) and report.reference.matched + report.reference.fused == report.reference.modules == 13
    assert report.reference.error < 1e-5 and report.table().startswith("The port follows Sequential")


@pytest.mark.parametrize(
    ("planted", "style", "module", "cause", "code"),
    [
        ("bias", None, "1.down", "the bias is counted 4 times", "ttnn.linear"),
        ("no bias", "fused", "1.down", "the bias is left out", "ttnn.linear"),
        ("no reduction", None, "1.down", "a reduction is missing", "ttnn.linear"),
        ("transposed", "fused", "1.up", "a transposition", "ttnn.linear"),
        ("half", None, "1.down", "a constant factor: the port's value is 1/2 times", "ttnn.linear"),
        ("shards", None, "1.down", None, "ttnn.linear"),
        ("relu", None, "1.act", "the port applies relu", "ttnn.linear"),
        ("rms", "fused", "1.norm", None, "ttnn.rms_norm"),
        ("epsilon", None, "1.norm", "an epsilon", "ttnn.layer_norm"),
        ("reduced twice", None, "1", "counts the output of 1.down 4 times", '"reduced twice"'),
        ("no residual", None, "1", "does not add the output of 0", "ttnn.all_reduce"),
    ],
)
def test_a_planted_mistake_is_traced_to_its_module(mesh, planted, style, module, cause, code):
    found = stack_report(mesh, planted, style, model_first=len(planted) % 2).divergence
    assert found.module == module and code in linecache.getline(found.file, found.line)
    assert cause is None or cause in found.cause


@pytest.mark.parametrize("port_dtype", [torch.float32, torch.bfloat16])
def test_a_bfloat16_model_shows_a_mistake_whichever_weights_the_port_has(mesh, port_dtype):
    model, x = mlp_stack(layers=2), torch.randn(1, 1, 8, 128)
    narrow, own = copy.deepcopy(model).bfloat16(), copy.deepcopy(model).to(port_dtype)

    def report(planted):
        return compared(lambda: narrow(x.bfloat16()), lambda: port_of_stack(mesh, own, x.to(port_dtype), planted))

    found = report("bias").divergence
    assert follows(report(None), 13) and found.module == "1.down" and "counted 4 times" in found.cause


GPT2_MISTAKES = {
    None: None,
    "bias": "h.1.mlp.c_proj",
    "no scale": "h.1.attn.c_proj",
    "positions": "wpe",
    "no last norm": "ln_f",
    "attention's bias": "h.1.attn.c_proj",
    "no reduction": "h.1.mlp.c_proj",
    "transposed": "h.1.attn.c_proj",
    "no mask": "h.1.attn.c_proj",
    "qkv order": "h.1.attn.c_proj",
    "other norm": "h.1.ln_2",
    "relu": "h.1.mlp.act",
    "no residual": "h.1",
    "rms": "h.1.ln_1",
}


@pytest.mark.parametrize("planted", list(GPT2_MISTAKES)[:5])
def test_a_small_gpt2_with_padded_tokens_and_fused_heads(mesh, planted):
    config = transformers.GPT2Config(n_embd=128, n_head=4, n_layer=2, vocab_size=64, n_positions=64, n_inner=128)
    model, tokens = transformers.GPT2Model(config).eval(), torch.randint(64, (1, 9))
    for each in model.parameters():
        each.data += 0.1 * torch.randn_like(each)
    report = compared(lambda: model(tokens), lambda: port_of_gpt2(mesh, model, tokens, planted))
    assert (report.divergence and report.divergence.module) == GPT2_MISTAKES[planted]
    if planted is None:
        assert follows(report, 29)
        other = compared(lambda: model(tokens), lambda: port_of_gpt2(mesh, model, tokens, exact_gelu=True))
        assert follows(other, 29) and "GELU" in other.reference.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("planted", GPT2_MISTAKES)
def test_gpt2_with_its_real_weights(mesh, planted):
    name = "openai-community/gpt2"
    model = transformers.GPT2Model.from_pretrained(name).eval()
    text = "The quick brown fox jumps over the lazy dog, and then it goes home to sleep for a while."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    report = compared(lambda: port_of_gpt2(mesh, model, tokens, planted), lambda: model(tokens))
    assert (report.divergence and report.divergence.module) == GPT2_MISTAKES[planted]
    assert planted or follows(report, 149)


def two_layers(sizes=(64, 128, 64)):
    return nn.Sequential(nn.Linear(*sizes[:2]), nn.ReLU(), nn.Linear(*sizes[1:]))


def transposed(mesh, model, x, scale):
    for at in (0, 2):
        x = put(mesh, x[0].T) if at == 0 else ttnn.relu(x)
        x = ttnn.matmul(put(mesh, model[at].weight * (scale if at else 1)), x) + put(mesh, model[at].bias[:, None])


def padded(mesh, model, x, scale):
    def spread(values, dim):
        return F.pad(values.movedim(dim, -1).unflatten(-1, (4, -1)), (0, 7)).flatten(-2).movedim(-1, dim)

    y = linear(mesh, put(mesh, F.pad(x, (0, 0, 0, 20))), spread(model[0].weight.T, 1), spread(model[0].bias, 0))
    reduced(mesh, ttnn.relu(y), spread(model[2].weight.T, 0) * scale, model[2].bias)


def by_rows(mesh, model, x, scale):
    y = ttnn.linear(put(mesh, x, dim=1), put(mesh, model[0].weight.T), bias=put(mesh, model[0].bias[None]))
    ttnn.linear(ttnn.relu(y), put(mesh, model[2].weight.T * scale), bias=put(mesh, model[2].bias[None]))


def token_by_token(mesh, model, x, scale):
    for at, row in enumerate(x.split(1, 1)):
        y = linear(mesh, put(mesh, row), model[0].weight.T, model[0].bias, activation="relu")
        reduced(mesh, y, model[2].weight.T * (scale if at else 1), model[2].bias)


def last_token_only(mesh, model, x, scale):
    y = linear(mesh, put(mesh, x), model[0].weight.T, model[0].bias, activation="relu")
    reduced(mesh, y[:, -1:], model[2].weight.T * scale, model[2].bias)


def summed_on_the_host(mesh, model, x, scale):
    y = linear(mesh, put(mesh, x), model[0].weight.T, model[0].bias, activation="relu")
    return sum(parts(linear(mesh, y, model[2].weight.T * scale, dim=0))) + model[2].bias


def with_a_module_on_the_host(mesh, model, x, scale):
    y = linear(mesh, put(mesh, x), model[0].weight.T, model[0].bias)
    y = model[1](torch.cat(parts(y), -1))
    reduced(mesh, put(mesh, y, dim=2), model[2].weight.T * scale, model[2].bias)


def through_numpy(mesh, model, x, scale):
    y = linear(mesh, put(mesh, x), model[0].weight.T, model[0].bias, activation="relu")
    y = ttnn.to_torch(y, torch.float32, mesh_composer=ttnn.ConcatMeshToTensor(mesh, 2)).numpy().copy()
    reduced(mesh, put(mesh, torch.from_numpy(y), dim=2), model[2].weight.T * scale, model[2].bias)


def as_a_module(mesh, model, x, scale):
    class Port(nn.Module):
        def forward(self, x):
            return summed_on_the_host(mesh, model, x, scale)

    Port()(x)


PORTS = [transposed, padded, by_rows, token_by_token, last_token_only, summed_on_the_host]


@pytest.mark.parametrize("port", [*PORTS, with_a_module_on_the_host, through_numpy, as_a_module])
def test_however_the_port_lays_it_out(mesh, port):
    model, x = two_layers((64, 100 if port is padded else 128, 64)), torch.randn(1, 12, 64)
    assert follows(compared(lambda: port(mesh, model, x, 1), lambda: model(x)), 3)
    assert compared(lambda: model(x), lambda: port(mesh, model, x, 1.5)).divergence.module == "2"


@pytest.mark.parametrize(
    ("planted", "cause", "code"),
    [
        ("mean", "before the bias, the port's value is 1/4 times", "0.25"),
        ("minus", "the bias is counted -1 times", "y - bias"),
        ("no activation", "leaves out the activation", "ttnn.linear"),
        ("summed again", "the port's value is 4 times", "summed again"),
        ("bias again", "the bias is counted 2 times", "bias again"),
    ],
)
def test_a_bias_that_is_added_after_the_sum(mesh, planted, cause, code):
    model, x = two_layers(), torch.randn(1, 12, 64)

    def port():
        y, bias = linear(mesh, put(mesh, x), model[0].weight.T, model[0].bias), put(mesh, model[2].bias[None])
        y = linear(mesh, y if planted == "no activation" else ttnn.relu(y), model[2].weight.T, dim=0)
        y = ttnn.all_reduce(y, cluster_axis=1)
        y = y * 0.25 if planted == "mean" else y
        y = y - bias if planted == "minus" else y + bias
        y = ttnn.all_reduce(y, cluster_axis=1) if planted == "summed again" else y
        return y + bias if planted == "bias again" else y

    found = compared(lambda: model(x), port).divergence
    assert found.module == ("1" if planted == "no activation" else "2")
    assert cause in found.cause and code in linecache.getline(found.file, found.line)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gain_and_a_scale_that_are_folded_into_the_next_weight(mesh, dtype):
    model, x = nn.Sequential(nn.RMSNorm(64, 1e-5), *two_layers()).to(dtype), torch.randn(1, 12, 64).to(dtype)
    nn.init.normal_(model[0].weight, 1, 0.2)

    def port():
        y = ttnn.rms_norm(put(mesh, x), epsilon=1e-5)
        y = linear(mesh, y, (model[1].weight * model[0].weight).T / 3, model[1].bias / 3, activation="relu")
        reduced(mesh, y, model[3].weight.T * 3, model[3].bias)

    assert follows(report := compared(lambda: model(x), port), 2) and report.reference.fused == 3


def test_channels_last(chip):
    model, x = nn.Sequential(nn.Conv2d(32, 32, 1), nn.Tanh()), torch.randn(2, 32, 5, 5)

    def port(function):
        rows = put(chip, x.permute(0, 2, 3, 1).reshape(1, 1, 50, 32))
        function(linear(chip, rows, model[0].weight.flatten(1).T, model[0].bias))

    assert follows(compared(lambda: model(x), lambda: port(ttnn.tanh)), 2)
    assert compared(lambda: model(x), lambda: port(ttnn.sigmoid)).divergence.module == "1"


def test_a_port_of_one_layer_is_fed_by_the_model(mesh):
    model, x, taken = mlp_stack(layers=8), torch.randn(1, 1, 8, 128), []
    model[5].register_forward_hook(lambda _, args, result: taken.append((args[0], result)))

    def port(share):
        block, (given, expected) = model[5], taken[-1]
        y = norm(mesh, put(mesh, given), block.norm)
        y = linear(mesh, y, block.gate.weight.T, block.gate.bias, activation="silu") * linear(
            mesh, y, block.up.weight.T, block.up.bias
        )
        return parts(put(mesh, given) + reduced(mesh, y, block.down.weight.T, block.down.bias * share))[0] - expected

    assert follows(compared(lambda: model(x), lambda: port(1)), 6)
    assert compared(lambda: model(x), lambda: port(4)).divergence.module == "5.down"


def test_an_uploaded_golden_output_vouches_for_nothing(mesh):
    model, x = two_layers(), torch.randn(1, 12, 64)
    report = compared(lambda: ttnn.abs(put(mesh, model(x))), lambda: padded(mesh, two_layers((64, 100, 64)), x, 1))
    assert report.divergence.module == "0"


def test_rotary_tables_and_fused_steps_that_the_script_calls_itself_are_not_blamed(chip):
    class Tables(nn.Module):
        def forward(self, x):
            return torch.arange(x.numel()).view(x.shape).cos()

    tables, first, second, x = Tables(), nn.SiLU(), nn.Tanh(), torch.randn(4, 32)

    def report(function):
        def port():
            halves = put(chip, torch.arange(128).view(4, 32).cos() / 2)
            function(ttnn.mul(put(chip, x), halves, input_tensor_a_activations=[ttnn.UnaryOpType.SILU]) * 2)

        return compared(lambda: second(tables(x) * first(x)), port)

    assert follows(report(ttnn.tanh)) and report(ttnn.sigmoid).divergence.kind == "Tanh"


def test_layers_that_a_script_calls_one_by_one_have_their_whole_names(mesh):
    x = torch.randn(1, 1, 8, 128)
    with ttnn.compare() as report:
        model = mlp_stack(layers=2)
        model.forward(x)
        port_of_stack(mesh, model, x, "bias")
    assert report.divergence.module == "1.down"


def test_a_model_or_single_tensors_are_handed_over(mesh):
    model, other, x = mlp_stack(layers=2), nn.Linear(128, 8), torch.randn(1, 1, 8, 128)
    steps = lambda: other(x), lambda: model[1](model[0](x))
    assert follows(compared(*steps, lambda: port_of_stack(mesh, model, x), reference=model), 12)
    assert (
        compared(*steps, lambda: port_of_stack(mesh, model, x, "bias"), reference=model).divergence.module == "1.down"
    )
    with ttnn.compare() as report:
        report.expect("doubled", 2 * x)
        y = put(mesh, x, dim=3) * 2
        ttnn.exp(y)
        report.expect("exp", x.exp() ** 2 * 3)
        with pytest.raises(ValueError, match="after the with block"):
            _ = report.divergence
        with pytest.raises(ValueError, match="tensor of floats"):
            report.expect("tokens", torch.arange(3))
    assert report.divergence.module == "exp" and "1/3 times" in report.divergence.cause
    with pytest.raises(TypeError, match="reference"), ttnn.compare(reference=x):
        pass


def test_without_a_model_the_report_says_what_it_measured(chip, tmp_path):
    stranger = nn.Linear(32, 32)
    report = compared(lambda: stranger(torch.randn(4, 32)), lambda: ttnn.exp(put(chip, torch.randn(32, 32))))
    report.write_json(tmp_path / "report.json")
    assert report.table().startswith("This measures rounding only") and "Linear ran" in report.table()
    assert json.loads((tmp_path / "report.json").read_text())["divergence"] is None


def test_the_model_sees_no_difference():
    def run(watch):
        torch.manual_seed(0)
        layers = nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(6, 8)
        model = nn.Sequential(*layers, nn.TransformerEncoderLayer(8, 2, 16)).bfloat16()
        with watch:
            (y := model(torch.randn(2, 4, 8).bfloat16())).square().sum().backward()
        return y, model.state_dict(), model[0].weight.grad, torch.rand(1)

    torch.testing.assert_close(run(ttnn.compare()), run(torch.enable_grad()), rtol=0, atol=0)
    assert not nn.modules.module._global_forward_hooks and not nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("order", ["in turns", "port first", "model first"])
def test_a_long_run_keeps_a_bounded_part(chip, monkeypatch, order):
    monkeypatch.setattr(spool, "MOST_ENTRIES", 60)
    model, inputs = nn.Linear(32, 32), torch.randn(50, 4, 32)

    def report(wrong):
        ports = [
            lambda at=at, x=x: linear(chip, put(chip, x), model.weight.T, model.bias * (1 + (at == wrong)))
            for at, x in enumerate(inputs)
        ]
        models = [lambda x=x: model(x) for x in inputs]
        turns = [each for pair in zip(models, ports, strict=True) for each in pair]
        return compared(*{"in turns": turns, "port first": ports + models, "model first": models + ports}[order])

    assert follows(sound := report(None), 25) and "only a part" in sound.reference.notes[0]
    assert "counted 2 times" in report(45 if order == "in turns" else 2).divergence.cause


def test_the_accumulated_error_goes_through_the_host_a_file_and_a_move(chip, tmp_path):
    a = torch.randn(32, 64)
    ttnn.dump_tensor(tmp_path / "old.tensorbin", put(chip, a + 1))
    with ttnn.compare() as report:
        x = ttnn.move(ttnn.reallocate(put(chip, a, ttnn.bfloat4_b)))
        ttnn.dump_tensor(tmp_path / "x.tensorbin", x)
        back = read(ttnn.load_tensor(tmp_path / "x.tensorbin", device=chip))
        back[:, :32] *= 2
        y = ttnn.neg(put(chip, back.T.tanh()))
        torch.testing.assert_close(report.ideal(y), [-torch.cat([2 * a[:, :32], a[:, 32:]], 1).T.tanh()])
        assert not report.gaps
        ttnn.load_tensor(tmp_path / "old.tensorbin")
    assert report.calls[-1].accumulated_error > 0.05 > report.calls[-1].own_error
    assert [each.op for each in report.gaps] == ["load_tensor"]


def test_under_pytest_a_sound_test_does_not_answer_for_a_wrong_one(tmp_path):
    (tmp_path / "test_port.py").write_text(
        "import pytest, torch\nfrom ports import *\n"
        "@pytest.mark.parametrize('planted', [None, 'bias'])\n"
        "@pytest.mark.parametrize('mesh_device', [(1, 4)], indirect=True)\n"
        "@pytest.mark.parametrize('device_params', [{'fabric_config': True}], indirect=True)\n"
        "def test_it(mesh_device, reset_seeds, planted):\n"
        "    model, x = mlp_stack(layers=2), torch.randn(1, 1, 8, 128)\n"
        "    model(x), port_of_stack(mesh_device, model, x, planted)\n"
    )
    options = "-p", "meshtwin.pytest_plugin", "--compare-json", "r.json", "--compare-html", "r.html"
    done = python("-m", "pytest", *options, cwd=tmp_path, env={"PYTHONPATH": str(ROOT / "tests")})
    found = json.loads((tmp_path / "r.json").read_text())["divergence"]
    assert "The port stops following Sequential at 1.down" in done.stdout and found["module"] == "1.down"
    assert found["line"] in [each["line"] for each in found["lines"]]
    assert "counted 4 times" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_the_loaders_trials_are_not_searched_for(monkeypatch, tmp_path):
    followed, follow, model = [], matching.Matcher.follow, tiny().eval()
    monkeypatch.setattr(matching.Matcher, "follow", lambda *args: followed.append(args[1]) or follow(*args))
    model.save_pretrained(tmp_path)
    tokens = torch.arange(3, 11)[None]
    with ttnn.compare() as comparison, load_on_mesh(tmp_path, "1x1", context=64) as port:
        port(tokens), model(tokens)
    assert [run.calls[0].kinds for run in followed] == [("LlamaForCausalLM",)]
    assert comparison.divergence is None and comparison.reference.matched
