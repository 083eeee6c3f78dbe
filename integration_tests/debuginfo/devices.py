import pytest
import torch

HAS_DEVICE_THREAD = torch.cuda.is_available() or hasattr(
    torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"
)
needs_device_thread = pytest.mark.skipif(
    not HAS_DEVICE_THREAD, reason="needs a GPU, or a torch that can simulate one"
)
