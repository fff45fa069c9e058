import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny models make thousands of small calls, and each would wait for a core that another test holds."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
