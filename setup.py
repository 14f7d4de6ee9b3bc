"""Builds the compiled tokenizer. Without a C compiler the install still succeeds, and the model's own one is used."""

from setuptools import Extension, setup

FOLDER = "vlmprep/encoding/tokens"

setup(
    ext_modules=[
        Extension(
            "vlmprep.encoding.tokens._bpe",
            sources=[f"{FOLDER}/_bpe.c"],
            depends=[f"{FOLDER}/{header}.h" for header in ("added", "encoding", "merges", "vocabulary", "words")],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
