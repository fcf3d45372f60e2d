"""Fitted preprocessing stays as it is, and the estimator after it trains."""

import numpy as np
import pytest
import skl2onnx
import torch
from sklearn import decomposition, preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.random_projection import GaussianRandomProjection
from torch.nn import functional

import bapipe_hls as bp
from bapipe_hls._frontend.inspection import inspect
from support.autograd import assert_match, pipeline_gradients
from support.designs import forced_plan, interpreted
from support.graphs import normal

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, Y = 3 * normal(24, 6) + 1, np.arange(24) % 3
PCA, MinMaxScaler = decomposition.PCA, preprocessing.MinMaxScaler
StandardScaler = preprocessing.StandardScaler
PIPELINES = {
    "whitened, then scaled": (
        [MinMaxScaler(), PCA(4, whiten=True), MinMaxScaler()],
        {"target_opset": 9},
    ),
    "projected": (
        [GaussianRandomProjection(5, random_state=0), StandardScaler()],
        {"options": {StandardScaler: {"div": "div"}}, "naming": "net_"},
    ),
    "robust": (
        [preprocessing.RobustScaler(), decomposition.TruncatedSVD(3), preprocessing.MaxAbsScaler()],
        {"black_op": {"Scaler"}},
    ),
    "kernel": ([decomposition.KernelPCA(3, kernel="linear")], {}),
    "by column": (
        [
            ColumnTransformer(
                [("a", StandardScaler(), [4]), ("b", PCA(2), [5, 0, 2])], remainder="passthrough"
            )
        ],
        {},
    ),
}


def leaves(*arrays):
    return [torch.tensor(x, dtype=torch.float32, requires_grad=True) for x in arrays]


def converted(path, *steps, y=Y, **options):
    pipeline = make_pipeline(*steps).fit(X, y)
    path.write_bytes(skl2onnx.to_onnx(pipeline, X[:1], **options).SerializeToString())
    return pipeline, bp.load(path)


@pytest.mark.parametrize("name", PIPELINES)
def test_the_gradient_is_the_estimators_own_on_the_transformed_data(name, tmp_path):
    steps, options = PIPELINES[name]
    mlp = MLPClassifier((5,), activation="tanh", max_iter=2, random_state=0)
    pipeline, model = converted(tmp_path / "m.onnx", *steps, mlp, **options)
    plan = forced_plan(model, 24, 12)
    assert plan.warnings == ()
    names = ["coefficient", "coefficient1", "intercepts", "intercepts1"]
    w, v, b, c = own = leaves(*mlp.coefs_, *mlp.intercepts_)
    features = torch.tensor(pipeline[:-1].transform(X))
    functional.cross_entropy((features @ w + b).tanh() @ v + c, torch.tensor(Y)).backward()
    with interpreted(plan) as run:
        found = pipeline_gradients(run, plan, X, Y)[1]
    assert_match(
        {name.removeprefix("net_"): x.ravel() for name, x in found.items()},
        {name: x.grad.numpy().ravel() for name, x in zip(names, own, strict=True)},
    )


@pytest.mark.parametrize("kind", ["regressor", "two classes", "three classes"])
def test_other_estimators_train_on_their_own_loss(kind, tmp_path):
    steps = [StandardScaler(), PCA(5), MinMaxScaler(), decomposition.TruncatedSVD(3)]
    if kind == "regressor":
        estimator = MLPRegressor(hidden_layer_sizes=(), max_iter=2, random_state=0)
    else:
        estimator = LogisticRegression(max_iter=2)
    y = Y % 2 if kind == "two classes" else Y
    ops = {"LinearClassifier", "LinearRegressor", "Normalizer"}
    pipeline, model = converted(tmp_path / "m.onnx", *steps, estimator, y=y, black_op=ops)
    features = torch.tensor(pipeline[:-1].transform(X)).float()
    if kind == "regressor":
        w, b = own = leaves(*estimator.coefs_, *estimator.intercepts_)
        y = y[:, None].astype(np.float32)
        loss = functional.mse_loss(features @ w + b, torch.tensor(y))
    else:
        w, b = estimator.coef_.T, estimator.intercept_
        if kind == "two classes":  # skl2onnx gives each class a column, and normalises the sigmoids
            w, b = np.hstack([-w, w]), np.hstack([-b, b])
        w, b = own = leaves(w, b)
        scores = functional.logsigmoid(features @ w + b) if len(b) == 2 else features @ w + b
        loss = functional.cross_entropy(scores, torch.tensor(y))
        assert loss.item() == pytest.approx(log_loss(y, pipeline.predict_proba(X)), rel=1e-5)
    loss.backward()
    plan = forced_plan(model, 24, 12, loss="mse" if kind == "regressor" else "cross-entropy")
    with interpreted(plan) as run:
        value, found = pipeline_gradients(run, plan, X, y)
    assert value == pytest.approx(loss.item(), rel=1e-5)
    assert_match(
        dict(enumerate(found[name].ravel() for name in sorted(found))),
        dict(enumerate(x.grad.numpy().ravel() for x in own)),
    )


def test_unfreeze_trains_the_preprocessing(tmp_path):
    mlp = MLPRegressor(hidden_layer_sizes=(5,), max_iter=2, random_state=0)
    _, model = converted(tmp_path / "m.onnx", PCA(3), mlp)
    assert inspect(model, {}, (), ()).frozen == ["transform_matrix", "mean"]
    assert inspect(model, {}, (), ("transform*",)).frozen == ["mean"]


def test_a_linear_model_trains_once_it_is_converted_as_its_refusal_says(tmp_path):
    steps = PCA(3), LogisticRegression(fit_intercept=False)
    (problem,) = inspect(converted(tmp_path / "a.onnx", *steps)[1], {}, (), ()).unsupported
    assert 'black_op={"LinearClassifier", ' in problem
    _, model = converted(tmp_path / "b.onnx", *steps, black_op={"LinearClassifier", "Normalizer"})
    assert inspect(model, {}, (), ()).trained == ["coef"]
