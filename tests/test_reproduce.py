import json

import numpy as np
from click.testing import CliRunner
from gpunet_cli.main import main

import gpunet

PAPER = {
    ("linear", False): 12.0,
    ("mlp-300", False): 4.7,
    ("mlp-300", True): 3.6,
    ("mlp-1000", False): 4.5,
    ("mlp-1000", True): 3.8,
    ("mlp-300-100", False): 3.05,
    ("mlp-300-100", True): 2.5,
    ("mlp-500-150", False): 2.95,
    ("mlp-500-150", True): 2.45,
    ("lenet5", False): 0.95,
    ("lenet5", True): 0.8,
}


def test_the_papers_table_is_rerun_with_the_errors_that_training_gives(tmp_path):
    data = gpunet.data.load("sample")
    x, y = data.train.inputs[:400], data.train.labels[:400]
    test = data.test.inputs[:200], data.test.labels[:200]
    np.savez(tmp_path / "few.npz", x_train=x, y_train=y, x_test=test[0], y_test=test[1])
    command = ["reproduce", "--data", str(tmp_path / "few.npz"), "--out", str(tmp_path / "runs")]
    command += ["--seeds", "3", "--epochs", "2", "--workers", "1"]

    entries = json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)

    rows = {(entry["network"], entry["distorted"]): entry for entry in entries}
    assert {key: round(100 * entry["paper"], 2) for key, entry in rows.items()} == PAPER
    model = gpunet.Model(gpunet.networks.lenet5(), seed=3)
    model.fit(x, y, recipe="paper", epochs=2, distort=0.9)
    assert rows["lenet5", True]["ours"] == model.evaluate(*test)["test_error"] < 0.6

    again = CliRunner().invoke(main, command)
    assert "of which 11 are in" in again.stderr
    assert again.stdout.splitlines()[1].split()[:4] == ["lenet5", "paper", "no", "0.95%"]


def test_a_step_of_the_papers_recipe_is_eta_over_mu_plus_h_times_the_gradient():
    """For one linear unit, h is the square of a weight's input, and 1 for the bias."""
    x, wanted, weight = np.array([[2.0, -0.5]]), [1.0], np.array([[0.3, 0.4]])
    model = gpunet.Model(gpunet.networks.linear(2, 1), scaling="none")
    model.set_parameters({"OUTPUT.weight": weight, "OUTPUT.bias": [0.1]})

    model.fit(x, wanted, recipe="paper", epochs=1, lr=0.1)

    miss = 0.6 - 0.2 + 0.1 - 1.0
    after = model.parameters
    np.testing.assert_allclose(
        after["OUTPUT.weight"], weight - 0.1 / (0.02 + x**2) * miss * x, 1e-6
    )
    np.testing.assert_allclose(after["OUTPUT.bias"], [0.1 - 0.1 / 1.02 * miss], 1e-6)
