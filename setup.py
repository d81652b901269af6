"""Ships ``csrc/`` inside the package, as data. Kernels compile on first use, never here."""

from setuptools import find_namespace_packages, find_packages, setup

SOURCE_FOLDERS = [f"apex_compat.csrc.{name}" for name in find_namespace_packages("csrc")]

setup(
    packages=[*find_packages(include=["apex_compat*"]), "apex_compat.csrc", *SOURCE_FOLDERS],
    package_dir={"apex_compat.csrc": "csrc"},
    package_data={"": ["*.h", "*.cuh", "*.cu", "*.cpp", "py.typed"]},
)
