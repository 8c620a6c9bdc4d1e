"""Builds the native kernel. All else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

SOURCES = "pipeline/kernel"

kernel = Extension(
    "pipeline.kernel._kernel",
    sorted(glob(f"{SOURCES}/*.c")),
    depends=sorted(glob(f"{SOURCES}/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    # Scaled pixels must equal NumPy's to the last bit, whatever CFLAGS say.
    extra_compile_args=["-std=gnu11", "-O3", "-fno-fast-math", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,  # without a compiler, the reference executor runs
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
