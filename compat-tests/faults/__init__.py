"""Fault scenarios: the cases of the C files here, which test_faults_*.py run and judge."""

import pytest

pytest.register_assert_rewrite("faults.plugin")
