"""The registry describes models without importing Keras."""

import pytest

from image_models.registry import get_model_spec
from tests.pipeline import helpers


def test_model_specs_are_read_without_importing_keras():
    script = (
        "import sys; from image_models.registry import MODEL_SPECS, get_model_spec;"
        "[get_model_spec(name) for name in [*MODEL_SPECS, 'absent_module:build']];"
        "print('keras' in sys.modules)"
    )
    assert helpers.wait_for_output(helpers.start_python("-c", script)).strip() == "False"


def test_user_model_spec_suits_every_task():
    spec = get_model_spec("operator:add")
    assert (spec.is_per_pixel, spec.initialize_from_data) == (None, None)
    assert spec.builder(2, 3) == 5


def test_unknown_model_error_lists_the_registered_names():
    with pytest.raises(ValueError, match=r"'resnet81'.*resnet18"):
        get_model_spec("resnet81")
