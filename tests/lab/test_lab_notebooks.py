from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
# What each one's prose says of its outputs, in order.
STORIES = {
    "1-tour": ["brighten passes", "smoothstep"],
    "2-edit-a-kernel": [
        'identifier "chanel" is undefined',
        "values and gradients FAILS",
        "odd sizes FAILS",
        "streaming passes",
        "st.global.cs",
        "attention_forward_lanes=8",
        "least_weight=0.1 rejected",
    ],
    "3-a-new-filter": ["Sampler Lanczos", "Lanczos"],
    "4-torch-and-cupy": ["torch.Tensor", "expected an array of float32"],
    "5-any-geometry": [
        "attention_3d passes",
        "inputs attention_3d",
        "bezier_align passes",
        "inputs bezier_align",
        "look passes",
        "inputs look",
    ],
    "6-splat-and-correlate": [
        "agrees with shifted products",
        "background (0, 0), patch (4, -3)",
        "agrees with grid_sample's transpose",
    ],
    "7-load-an-extension": ["x must be one image, and not [1, 120, 128]", "mirror FAILS", "race"],
}


def text_of(output):
    return output.get("text") or output.get("evalue") or output.get("data", {}).get("text/plain", "")


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_what_it_says(path, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(path, 4)
    # With no kernel directories, "python3" is this interpreter and not one that the user has registered.
    manager = AsyncKernelManager(kernel_name="python3")
    manager.kernel_spec_manager.kernel_dirs = []
    NotebookClient(notebook, manager, timeout=600).execute(cwd=tmp_path, cleanup_kc=True)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = " ".join(" ".join(map(text_of, outputs)).split())
    assert text.count("rejected") == sum("rejected" in words for words in STORIES[path.stem])
    for words in STORIES[path.stem]:
        _, found, text = text.partition(words)
        assert found, words
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2
