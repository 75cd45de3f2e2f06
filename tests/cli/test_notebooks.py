"""Notebooks, from the command line and in IPython."""

import json

from helpers import invoke, meshtwin, output_of, python

UPLOAD = "x = ttnn.from_torch(source, ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=ttnn.open_device(device_id=0))"
START = f"import torch, ttnn\nsource = torch.randn(32, 32)\n{UPLOAD}"


def test_a_notebook_runs_cell_by_cell(tmp_path):
    sources = [
        START,
        "y = ttnn.exp(x)  # é\ny.shape",
        "%matplotlib inline\n%env COLOUR=red\n!echo from a shell\nimport asyncio, os",
        "await asyncio.sleep(0)\n'hidden';",
        "%%time\nprint(os.environ['COLOUR'], open('beside').read())",
        "\n\nttnn.add(y, None)",
        "print('never')",
    ]
    cells = [{"cell_type": "markdown", "source": "# Title"}]
    cells += [{"cell_type": "code", "execution_count": None, "source": each.splitlines(True)} for each in sources]
    (file := tmp_path / "Tutorial.IPYNB").write_text(json.dumps({"cells": cells}), encoding="utf-8-sig")
    (tmp_path / "beside").write_text("its folder")
    done = meshtwin("run", "--compare-html", tmp_path / "page.html", file)
    assert done.returncode == 1 and "hidden" not in done.stdout and "never" not in done.stdout
    assert all(each in done.stdout for each in ("Shape([32, 32])", "from a shell", "red its folder")), done.stderr
    assert 'Tutorial.IPYNB:cell 7", line 3, in <module>\n    ttnn.add(y, None)' in done.stderr
    assert "cells.py" not in done.stderr and "Tutorial.IPYNB:cell 3:1  exp" in done.stderr
    assert "y = ttnn.exp(x)  # é" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_file_that_is_no_notebook_is_refused(tmp_path):
    (tmp_path / "x.ipynb").write_text('{"worksheets": []}')
    result = invoke("run", tmp_path / "x.ipynb")
    assert result.exit_code == 1 and "not a notebook of format 4" in result.output


def test_one_line_gives_ipython_ttnn_and_the_reports(tmp_path):
    cells = [
        "%load_ext meshtwin",
        "%meshtwin --compare",
        START,
        "torch.nn.Tanh()(source), ttnn.sigmoid(x);",
        "%meshtwin --show",
        "%%meshtwin --memory --profile --time\ny = ttnn.exp(x)",
        "assert y.shape == x.shape",
    ]
    program = f"""
import json
from IPython.core.interactiveshell import InteractiveShell
shell, shown = InteractiveShell.instance(), []
shell.display_formatter.active_types = shell.display_formatter.format_types
shell.display_pub.publish = lambda data, *_, **__: shown.append(data)
for cell in {cells!r}:
    shell.run_cell(cell).raise_error()
assert not shell.run_cell("%meshtwin --show").success
print(json.dumps(shown))
"""
    done = python("-c", program, env={"IPYTHONDIR": str(tmp_path)})
    page, *others = json.loads(output_of(done).splitlines()[-1])
    assert page["text/html"].startswith("<iframe sandbox") and "the port applies sigmoid" in page["text/html"]
    assert len(others) == 3 and all("exp" in each["text/plain"] for each in others)


def test_check_reads_the_python_among_ipythons_own_syntax(tmp_path):
    sources = [
        "import ttnn",
        "%%meshtwin --compare\nttnn.no1()",
        "!pip list \\\n  --local\nttnn.no2",
        "ttnn.add?\nx = (1\n  % 2\n  != 3)\ny = %time ttnn.no3()\n%timeit -n 3 ttnn.no4()",
        "\n%%bash\nls -l /a b",
    ]
    file = tmp_path / "x.ipynb"
    file.write_text(json.dumps({"cells": [{"cell_type": "code", "source": each} for each in sources]}))
    text = invoke("check", file).stdout
    assert "4 missing" in text and "Could not" not in text and "cell 3:3" in text
