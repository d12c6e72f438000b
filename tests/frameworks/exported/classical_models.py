"""Fits small trees and SVMs with the real libraries: classical_models.py FOLDER"""

import sys
import warnings
from pathlib import Path

import lightgbm
import numpy as np
import onnx
import onnxmltools
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import compose, decomposition, ensemble, impute, preprocessing, svm, tree
from sklearn.pipeline import make_pipeline

warnings.simplefilter("ignore")
FOLDER = Path(sys.argv[1])
RNG = np.random.default_rng(0)
UNIT = RNG.normal(size=(200, 5))
X = (UNIT * [1, 30, 0.01, 2, 5] + [0, 1000, 0, -3, 0]).astype(np.float32)
GAPS = np.where(RNG.random(X.shape) < 0.1, np.nan, X).astype(np.float32)
KINDS = np.column_stack([X[:, :4], RNG.integers(0, 8, len(X))]).astype(np.float32)
FOUR = (UNIT[:, :4] + RNG.normal(0, 0.3, (len(X), 4))).argmax(1)
TWO, NAMES = (FOUR > 1) * 5 + 2, np.array(["idle", "run", "sit", "walk"])[FOUR]
VALUE = np.sin(UNIT[:, 0]) + UNIT[:, 1] * UNIT[:, 2]
FEW = {"n_estimators": 5, "random_state": 0}


def scaled(model, scaler=preprocessing.StandardScaler):
    return make_pipeline(scaler(), model)


def some_columns_scaled():
    parts = [("a", preprocessing.RobustScaler(), [3, 1]), ("b", "passthrough", [0, 2])]
    return compose.ColumnTransformer(parts)


def forest():
    return ensemble.RandomForestClassifier(**FEW)


SCIKIT = {
    "tree": (tree.DecisionTreeClassifier(random_state=0), X, FOUR),
    "tree_stump": (tree.DecisionTreeRegressor(), X, np.ones(len(X))),
    "tree_gaps": (tree.DecisionTreeRegressor(max_depth=5, random_state=0), GAPS, VALUE),
    "forest": (forest(), X, NAMES),
    "forest_binary": (forest(), X, TWO),
    "forest_shallow": (ensemble.ExtraTreesClassifier(max_depth=4, **FEW), X, FOUR),
    "forest_regressor": (ensemble.RandomForestRegressor(max_depth=5, **FEW), X, UNIT[:, :3]),
    "forest_standard": (scaled(forest()), X, FOUR),
    "forest_min_max": (scaled(forest(), preprocessing.MinMaxScaler), X, FOUR),
    "forest_columns": (scaled(forest(), some_columns_scaled), X, FOUR),
    "forest_imputed": (scaled(forest(), impute.SimpleImputer), GAPS, FOUR),
    "forest_pca": (scaled(scaled(forest(), decomposition.PCA)), X, FOUR),
    "boosted": (ensemble.GradientBoostingClassifier(**FEW), X, FOUR),
    "boosted_binary": (ensemble.GradientBoostingClassifier(**FEW), X, TWO),
    "boosted_regressor": (ensemble.GradientBoostingRegressor(**FEW), X, VALUE),
    "boosted_histograms": (ensemble.HistGradientBoostingClassifier(max_iter=4), GAPS, FOUR),
    "adaboost": (ensemble.AdaBoostClassifier(**FEW), X, FOUR),
    "bagging": (ensemble.BaggingClassifier(**FEW), X, FOUR),
    "isolation": (ensemble.IsolationForest(max_samples=64, **FEW), X, None),
    "isolation_scaled": (scaled(ensemble.IsolationForest(max_samples=64, **FEW)), X, None),
    "svm": (scaled(svm.SVC()), X, NAMES),
    "svm_unscaled": (svm.SVC(gamma=0.01), X, TWO),
    "svm_pairs": (scaled(svm.SVC(decision_function_shape="ovo")), X, FOUR),
    "svm_chances": (scaled(svm.SVC(probability=True, random_state=0)), X, FOUR),
    "svm_chances_binary": (scaled(svm.NuSVC(probability=True, random_state=0)), X, TWO),
    "svm_polynomial": (scaled(svm.SVC(kernel="poly", degree=4, coef0=1)), X, FOUR),
    "svm_sigmoid": (scaled(svm.SVC(kernel="sigmoid")), X, TWO),
    "svm_linear": (scaled(svm.SVC(kernel="linear")), X, FOUR),
    "svm_liblinear": (svm.LinearSVC(), UNIT.astype(np.float32), FOUR),
    "svm_liblinear_binary": (svm.LinearSVC(), UNIT.astype(np.float32), TWO),
    "svm_regressor": (scaled(svm.SVR()), X, VALUE),
    "svm_regressor_linear": (scaled(svm.SVR(kernel="linear")), X, VALUE + UNIT[:, 0]),
    "svm_one_class": (scaled(svm.OneClassSVM(nu=0.2)), X, None),
}
XGBOOST = {
    "xgboost": (xgboost.XGBClassifier(max_depth=3, **FEW), GAPS, FOUR),
    "xgboost_binary": (xgboost.XGBClassifier(max_depth=4, **FEW), X, FOUR > 2),
    "xgboost_regressor": (xgboost.XGBRegressor(max_depth=4, **FEW), GAPS, VALUE),
    "xgboost_poisson": (xgboost.XGBRegressor(objective="count:poisson", **FEW), X, FOUR),
}
LIGHTGBM = {
    "lightgbm": (lightgbm.LGBMClassifier(verbose=-1, **FEW), GAPS, FOUR),
    "lightgbm_binary": (lightgbm.LGBMClassifier(verbose=-1, **FEW), X, TWO),
    "lightgbm_regressor": (lightgbm.LGBMRegressor(verbose=-1, **FEW), X, VALUE),
    "lightgbm_categories": (
        lightgbm.LGBMRegressor(verbose=-1, min_data_per_group=5, cat_smooth=1, **FEW),
        KINDS,
        VALUE + KINDS[:, 4] % 3,
    ),
}


def save(name, exported, x):
    onnx.save(exported, FOLDER / f"{name}.onnx")
    np.save(FOLDER / f"{name}.npy", x[:40])


for name, (model, x, y) in SCIKIT.items():
    opsets = {"": 18, "ai.onnx.ml": 3}
    options = {"zipmap": False} if name == "svm_pairs" else None  # its scores are not by class
    save(name, skl2onnx.to_onnx(model.fit(x, y), x[:1], target_opset=opsets, options=options), x)
TYPES = [("X", FloatTensorType([None, 5]))]
for name, (model, x, y) in XGBOOST.items():
    save(name, onnxmltools.convert_xgboost(model.fit(x, y), initial_types=TYPES), x)
for name, (model, x, y) in LIGHTGBM.items():
    model.fit(x, y, categorical_feature=[4] if x is KINDS else "auto")
    save(name, onnxmltools.convert_lightgbm(model, initial_types=TYPES), x)
