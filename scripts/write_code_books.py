"""Writes src/quant/code_books.inc from the `gguf` package. Run it with ./run verify's Python."""

import textwrap
from pathlib import Path

from gguf import quants

HEAD = """\
// The code books of GGUF's IQ types, one after the other, for the host's codecs and the GPU's kernels alike.
// Iwan Kawrakow designed them for ggml (MIT licence, copyright the ggml authors), and the formats are defined
// by them. An entry has eight levels of two bits, or in IQ3 four of four bits, with the first lowest.
// scripts/write_code_books.py writes this file.
"""

lines = []
for kind in (quants.IQ2_XXS, quants.IQ2_XS, quants.IQ2_S, quants.IQ3_XXS, quants.IQ3_S, quants.IQ1_S):
    kind.init_grid()
    count, width = kind.grid_shape
    entries = [
        sum(kind.grid_map.index(value) << 16 // width * i for i, value in enumerate(values))
        for values in kind.grid.reshape(count, width)
    ]
    lines += ["", f"// {kind.__name__}: {count} entries"]
    lines += [line.replace(" ", "") for line in textwrap.wrap(" ".join(f"{each}," for each in entries), 126)]
(Path(__file__).parents[1] / "src" / "quant" / "code_books.inc").write_text(HEAD + "\n".join(lines) + "\n")
