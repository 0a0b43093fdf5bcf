"""The estimators, held to scikit-learn's own checks and used with its tools."""

import inspect
from dataclasses import fields

import numpy as np
import pytest
from examples import bars, blobs, digits
from sklearn.datasets import load_iris, make_regression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from gpunet import Model, Recipe, load, networks
from gpunet.errors import NetworkError, SettingError
from gpunet.optimizers import Sgd
from gpunet.sklearn import Classifier, Regressor


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_scikit_learns_checks_pass(kind):
    results = check_estimator(kind(epochs=10, lr=0.01), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_every_setting_of_a_recipe_is_a_parameter_that_reaches_fit():
    lacking = {field.name for field in fields(Recipe)} - {*inspect.signature(Classifier).parameters}
    assert lacking == {"rehearsal", "frozen_statistics"}  # which need a trained model
    x, y = blobs()
    settings = {"epochs": 3, "batch_size": 7, "lr": 0.1, "optimizer": Sgd(momentum=0.5)}
    estimator = Classifier("mlp-5", random_state=4, **settings).fit(x, y)
    assert estimator.model_.history == Model(networks.mlp(4, (5,), 3), seed=4).fit(x, y, **settings)


def test_without_arguments_they_learn_in_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), Classifier())
    assert cross_val_score(pipeline, *load_iris(return_X_y=True), cv=2).min() > 0.9
    x, y = make_regression(200, 3, n_targets=2, random_state=0)
    assert Regressor().fit(x[:150], y[:150]).score(x[150:], y[150:]) > 0.95


def test_a_grid_search_gives_the_same_scores_in_two_processes():
    grid = {"lr": [0.0, 0.02], "network": ["linear", networks.mlp(4, (8,), 3)]}
    alone, shared = (
        GridSearchCV(Classifier(epochs=10), grid, cv=2, n_jobs=n, error_score="raise").fit(*blobs())
        for n in (1, 2)
    )
    assert (alone.cv_results_["mean_test_score"] == shared.cv_results_["mean_test_score"]).all()
    assert shared.best_params_["lr"] == 0.02
    assert shared.best_score_ == 1


def test_pictures_get_a_convolutional_network_and_the_model_keeps_the_labels(tmp_path):
    pictures, y = bars()
    labels = np.array(["row", "column", "noise"])[y]
    estimator = Classifier("local", epochs=20, distort=0).fit(pictures, labels)
    assert estimator.model_.network.input_shape == (1, 8, 8)
    assert estimator.score(pictures, labels) == 1
    estimator.model_.save(tmp_path / "model")
    assert (load(tmp_path / "model").predict(pictures) == labels).all()
    x, y = digits().train.inputs[:20], digits().train.labels[:20]
    assert Classifier(epochs=1, engine="array").fit(x, y).model_.network.gives_distances


def test_a_function_builds_the_network_for_the_data():
    estimator = Classifier(lambda shape, outputs: networks.mlp(shape, (2,), outputs), epochs=1)
    assert estimator.fit(*blobs()).model_.network == networks.mlp(4, (2,), 3)
    with pytest.raises(NetworkError, match="network must be"):
        Classifier((300, 100)).fit(*blobs())


def test_a_regressor_takes_one_hot_rows_for_values_and_answers_far_from_its_data():
    x, y = blobs()
    estimator = Regressor(epochs=1).fit(x, np.eye(3)[y])
    assert estimator.predict(x + 1e6).shape == (len(x), 3)


def test_a_keyword_from_elsewhere_is_answered_with_the_estimators():
    with pytest.raises(SettingError, match=r"'max_iter' for Classifier\. Use epochs="):
        Classifier(max_iter=5)
    with pytest.raises(SettingError, match="Use network="):
        Classifier(hidden_layer_sizes=(5,))
    with pytest.raises(SettingError, match="Use random_state="):
        Regressor(seed=5)
