import os

import jax
import pytest

from spmdpart.ir import verify

# Tests spend their time compiling, not running. Subprocesses inherit this.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
jax.config.update("jax_num_cpu_devices", 8)
verify.IS_ON = True


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Commands keep compiled programs in the user's cache folder, which tests must leave alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", folder := str(tmp_path_factory.mktemp("cache")))
        jax.config.update("jax_compilation_cache_dir", folder)
        yield
